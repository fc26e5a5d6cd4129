#include <algorithm>
#include <array>
#include <utility>

#include "tessera/core/error.hpp"
#include "tessera/memory/placement.hpp"

namespace tessera {
namespace {

void settle(ChunkPlacement& placement, const ChunkBytes& chunk, const PlacementOptions& options) {
  if (chunk.must_offload) placement.optimizer = Pool::host;
  if (chunk.frozen) {  // Only checkpoints read its master weights.
    const bool is_the_shard = chunk.weights_are_master && placement.weights != WeightPlacement::host_shard;
    placement.optimizer = is_the_shard ? Pool::device : Pool::host;
  }
  if (chunk.ranks == 1 && placement.weights == WeightPlacement::device_shard)
    placement.weights = WeightPlacement::gathered;
  if (options.reduce_gradients == ReduceGradients::step) placement.keep_gradient = KeepFor::step;
  if (options.reduce_gradients == ReduceGradients::microbatch) placement.keep_gradient = KeepFor::microbatch;
  if (chunk.ranks == 1 && placement.optimizer == Pool::device)
    placement.keep_gradient = KeepFor::step;  // It is its own shard.
}

// From the end, because the last layers' gradients are finished first and have the most time to transfer.
std::vector<bool> last_share(const AccessTrace& trace, double fraction, int64_t ChunkBytes::*bytes) {
  double wanted = 0;
  for (const ChunkBytes& chunk : trace.chunks) wanted += fraction * static_cast<double>(chunk.*bytes);
  std::vector<bool> chosen(trace.chunks.size());
  for (size_t index = chosen.size(); index-- > 0;) {
    const auto own = static_cast<double>(trace.chunks[index].*bytes);
    if (wanted < own / 2) break;
    chosen[index] = true;
    wanted -= own;
  }
  return chosen;
}

std::vector<ChunkPlacement> static_placements(const AccessTrace& trace, const PlacementOptions& options) {
  const std::vector<bool> sharded = last_share(trace, options.shard_param_frac, &ChunkBytes::weights);
  const std::vector<bool> offloaded = last_share(trace, options.offload_optim_frac, &ChunkBytes::optimizer);
  const std::vector<bool> on_host = last_share(trace, options.offload_param_frac, &ChunkBytes::weights);
  std::vector<ChunkPlacement> placements(trace.chunks.size());
  for (size_t index = 0; index < placements.size(); ++index) {
    ChunkPlacement& placement = placements[index];
    if (sharded[index] && trace.chunks[index].ranks > 1) placement.weights = WeightPlacement::device_shard;
    if (offloaded[index]) placement.optimizer = Pool::host;
    if (offloaded[index] && on_host[index]) placement.weights = WeightPlacement::host_shard;
    placement.keep_gradient =
        placement.weights == WeightPlacement::gathered ? KeepFor::while_room : KeepFor::microbatch;
    settle(placement, trace.chunks[index], options);
  }
  return placements;
}

// Each step offloads one more chunk's optimizer state, from the end; after all of those, one more chunk's weights.
std::vector<ChunkPlacement> placements_after(int64_t steps, const AccessTrace& trace, const PlacementOptions& options) {
  const int64_t count = std::ssize(trace.chunks);
  std::vector<ChunkPlacement> placements(
      count, {options.prefer_whole_copies ? WeightPlacement::gathered : WeightPlacement::device_shard, Pool::device,
              KeepFor::while_room, KeepFor::while_room});
  for (int64_t index = 0; index < count; ++index) {
    if (count - index <= steps) placements[index].optimizer = Pool::host;
    if (2 * count - index <= steps) placements[index].weights = WeightPlacement::host_shard;
    settle(placements[index], trace.chunks[index], options);
  }
  return placements;
}

int64_t bytes_needed(const AccessTrace& trace, const std::vector<ChunkPlacement>& placements,
                     const PlacementOptions& options) {
  std::vector<ChunkFootprint> passing;
  int64_t lasting = 0;
  for (size_t index = 0; index < placements.size(); ++index) {
    ChunkFootprint& own = passing.emplace_back(footprint(trace.chunks[index], placements[index]));
    const bool stays = options.prefer_whole_copies || placements[index].keep_gradient == KeepFor::step;
    lasting += own.lasting + (stays ? std::exchange(own.gradient, 0) : 0);
  }
  int64_t busiest = 0;
  for (const ProgramPoint& point : trace.points) {
    int64_t bytes = point.other_bytes;
    for (const int chunk : point.weights) bytes += passing[chunk].weights;
    for (const int chunk : point.gradients) bytes += passing[chunk].gradient;
    busiest = std::max(busiest, bytes);
  }
  return lasting + busiest + (options.prefer_whole_copies ? 0 : transfer_room(trace, placements, options));
}

std::vector<ChunkPlacement> automatic_placements(const AccessTrace& trace, const PlacementOptions& options) {
  int64_t fewest = 0;
  for (int64_t most = 2 * std::ssize(trace.chunks); fewest < most;) {
    const int64_t steps = (fewest + most) / 2;
    if (bytes_needed(trace, placements_after(steps, trace, options), options) <= options.device_bytes) {
      most = steps;
    } else {
      fewest = steps + 1;
    }
  }
  return placements_after(fewest, trace, options);
}

constexpr std::array<std::pair<const char*, PlacementPolicy>, 2> policies = {
    {{"auto", automatic_placements}, {"static", static_placements}}};

}  // namespace

PlacementPolicy placement_policy(const std::string& name) {
  std::string known;
  for (const auto& [own_name, policy] : policies) {
    if (name == own_name) return policy;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", own_name);
  }
  refuse("there is no placement policy '{}'; there are: {}", name, known);
}

ChunkFootprint footprint(const ChunkBytes& chunk, const ChunkPlacement& placement) {
  const bool split = chunk.ranks > 1;
  const int64_t weight_shard = chunk.weights / chunk.ranks;
  const int64_t gradient_shard = chunk.gradient / chunk.ranks;
  ChunkFootprint bytes;
  const int64_t whole_and_shard = chunk.weights + (split ? weight_shard : 0);
  if (placement.weights == WeightPlacement::gathered) bytes.lasting = whole_and_shard;
  if (placement.weights == WeightPlacement::device_shard) bytes = {.lasting = weight_shard, .weights = chunk.weights};
  if (placement.weights == WeightPlacement::host_shard) bytes.weights = whole_and_shard;
  if (chunk.frozen) return bytes;

  // A reduction after the first lands beside the sum so far.
  const int64_t addend = split && placement.keep_gradient != KeepFor::step ? gradient_shard : 0;
  if (placement.optimizer == Pool::host) {
    bytes.gradient = chunk.gradient + (split ? gradient_shard : 0) + addend;
  } else {
    bytes.lasting += chunk.optimizer - (chunk.weights_are_master ? weight_shard : 0) + gradient_shard;
    bytes.gradient = split ? chunk.gradient + addend : 0;
  }
  return bytes;
}

}  // namespace tessera
