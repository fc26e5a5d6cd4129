#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "tessera/core/error.hpp"
#include "tessera/memory/placement.hpp"

namespace tessera {
namespace {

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

ChunkPlacement static_placement(bool sharded, bool offloaded, bool on_host) {
  ChunkPlacement placement{.optimizer = offloaded ? Pool::host : Pool::device};
  if (sharded) placement.weights = WeightPlacement::device_shard;
  if (offloaded && on_host) placement.weights = WeightPlacement::host_shard;
  placement.keep_gradient = placement.weights == WeightPlacement::gathered ? KeepFor::while_room : KeepFor::microbatch;
  return placement;
}

std::vector<ChunkPlacement> static_placements(const AccessTrace& trace, const PlacementOptions& options) {
  const std::vector<bool> sharded = last_share(trace, options.shard_param_frac, &ChunkBytes::weights);
  const std::vector<bool> offloaded = last_share(trace, options.offload_optim_frac, &ChunkBytes::optimizer);
  const std::vector<bool> on_host = last_share(trace, options.offload_param_frac, &ChunkBytes::weights);
  std::vector<ChunkPlacement> placements(trace.chunks.size());
  for (size_t index = 0; index < placements.size(); ++index) {
    const ChunkPlacement wanted = options.pattern.empty()
                                      ? static_placement(sharded[index], offloaded[index], on_host[index])
                                      : options.pattern[index % options.pattern.size()];
    placements[index] = settled(wanted, trace.chunks[index], options);
  }
  return placements;
}

// All three shares are taken from the same end.
std::vector<PlacementMix> static_path(const PlacementOptions& options) {
  PlacementMix mix;
  double begin = 0;
  for (const double end :
       std::set{options.shard_param_frac, options.offload_optim_frac, options.offload_param_frac, 1.0}) {
    const ChunkPlacement placement = static_placement(
        end <= options.shard_param_frac, end <= options.offload_optim_frac, end <= options.offload_param_frac);
    if (end > begin) mix.emplace_back(end - std::exchange(begin, end), placement);
  }
  return {mix};
}

std::vector<PlacementOptions> static_candidates(const PlacementOptions& options) { return {options}; }

ChunkPlacement automatic_placement(bool offloaded, bool on_host, const PlacementOptions& options) {
  const WeightPlacement on_device =
      options.prefer_whole_copies ? WeightPlacement::gathered : WeightPlacement::device_shard;
  return {on_host ? WeightPlacement::host_shard : on_device, offloaded ? Pool::host : Pool::device, KeepFor::while_room,
          options.prefer_whole_copies && !on_host ? KeepFor::step : KeepFor::while_room};
}

std::vector<PlacementMix> automatic_path(const PlacementOptions& options) {
  return {{{1, automatic_placement(false, false, options)}},
          {{1, automatic_placement(true, false, options)}},
          {{1, automatic_placement(true, true, options)}}};
}

// Its own forms, and the static policy's presets.
std::vector<PlacementOptions> automatic_candidates(const PlacementOptions& options) {
  const auto preset = [&](double shard, double optimizer, double parameters) {
    return PlacementOptions{"static",
                            shard,
                            optimizer,
                            parameters,
                            false,
                            options.reduce_gradients,
                            options.max_prefetch,
                            options.device_bytes};
  };
  PlacementOptions in_place = preset(0, 0, 0), whole_copies = options, no_prefetch = options;
  if (in_place.reduce_gradients == ReduceGradients::automatic) in_place.reduce_gradients = ReduceGradients::step;
  whole_copies.prefer_whole_copies = true;
  no_prefetch.max_prefetch = 0;
  return {in_place,        options,         whole_copies,    preset(0, 0, 0),
          preset(1, 0, 0), preset(1, 1, 0), preset(1, 1, 1), no_prefetch};
}

// Each step offloads one more chunk's optimizer state, from the end; after all of those, one more chunk's weights.
std::vector<ChunkPlacement> placements_after(int64_t steps, const AccessTrace& trace, const PlacementOptions& options) {
  const int64_t count = std::ssize(trace.chunks);
  std::vector<ChunkPlacement> placements(count);
  for (int64_t index = 0; index < count; ++index) {
    placements[index] = settled(automatic_placement(count - index <= steps, 2 * count - index <= steps, options),
                                trace.chunks[index], options);
  }
  return placements;
}

int64_t bytes_needed(const AccessTrace& trace, const std::vector<ChunkPlacement>& placements,
                     const PlacementOptions& options) {
  std::vector<ChunkFootprint> passing;
  int64_t lasting = 0;
  for (size_t index = 0; index < placements.size(); ++index) {
    ChunkFootprint& own = passing.emplace_back(footprint(trace.chunks[index], placements[index]));
    lasting += own.lasting + (reserves_gradient(placements[index], options) ? std::exchange(own.gradient, 0) : 0);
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

struct Policy {
  const char* name;
  PlacementPolicy place;
  std::vector<PlacementMix> (*path)(const PlacementOptions&);
  std::vector<PlacementOptions> (*candidates)(const PlacementOptions&);
};

constexpr std::array<Policy, 2> policies = {{{"auto", automatic_placements, automatic_path, automatic_candidates},
                                             {"static", static_placements, static_path, static_candidates}}};

const Policy& find_policy(const std::string& name) {
  std::string known;
  for (const Policy& policy : policies) {
    if (name == policy.name) return policy;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", policy.name);
  }
  refuse("there is no placement policy '{}'; there are: {}", name, known);
}

}  // namespace

PlacementPolicy placement_policy(const std::string& name) { return find_policy(name).place; }

std::vector<PlacementOptions> placement_candidates(const PlacementOptions& options) {
  return find_policy(options.policy).candidates(options);
}

std::vector<PlacementMix> placement_path(const PlacementOptions& options) {
  return find_policy(options.policy).path(options);
}

ChunkPlacement settled(ChunkPlacement placement, const ChunkBytes& chunk, const PlacementOptions& options) {
  if (chunk.must_offload) placement.optimizer = Pool::host;
  if (chunk.frozen) {  // Only checkpoints read its master weights.
    const bool is_the_shard = chunk.weights_are_master && placement.weights != WeightPlacement::host_shard;
    placement.optimizer = is_the_shard ? Pool::device : Pool::host;
  }
  if (chunk.ranks == 1 && placement.weights == WeightPlacement::device_shard) {
    placement.weights = WeightPlacement::gathered;
    placement.keep_gradient = KeepFor::while_room;
  }
  if (options.reduce_gradients == ReduceGradients::step) placement.keep_gradient = KeepFor::step;
  if (options.reduce_gradients == ReduceGradients::microbatch) placement.keep_gradient = KeepFor::microbatch;
  if (chunk.ranks == 1 && placement.optimizer == Pool::device)
    placement.keep_gradient = KeepFor::step;  // It is its own shard.
  return placement;
}

bool reserves_gradient(const ChunkPlacement& placement, const PlacementOptions& options) {
  return options.prefer_whole_copies || placement.keep_gradient == KeepFor::step;
}

ChunkFootprint footprint(const ChunkBytes& chunk, const ChunkPlacement& placement) {
  const bool split = chunk.ranks > 1;
  const int64_t weight_shard = chunk.weights / chunk.ranks;
  const int64_t gradient_shard = chunk.gradient / chunk.ranks;
  ChunkFootprint bytes;
  const int64_t whole_and_shard = chunk.weights + (split ? weight_shard : 0);
  if (placement.weights == WeightPlacement::gathered) bytes.lasting = whole_and_shard;
  if (placement.weights == WeightPlacement::device_shard) bytes = {.lasting = weight_shard, .weights = chunk.weights};
  if (placement.weights == WeightPlacement::host_shard) bytes = {.weights = whole_and_shard, .host = weight_shard};
  if (chunk.frozen) return bytes;

  // A reduction after the first lands beside the sum so far.
  const int64_t addend = split && placement.keep_gradient != KeepFor::step ? gradient_shard : 0;
  if (placement.optimizer == Pool::host) {
    bytes.gradient = chunk.gradient + (split ? gradient_shard : 0) + addend;
    const bool is_master = chunk.weights_are_master && placement.weights == WeightPlacement::host_shard;
    bytes.host += chunk.optimizer - (is_master ? weight_shard : 0) + gradient_shard;
  } else {
    bytes.gradient_sum = gradient_shard;
    bytes.lasting += chunk.optimizer - (chunk.weights_are_master ? weight_shard : 0) + gradient_shard;
    bytes.gradient = split ? chunk.gradient + addend : 0;
  }
  return bytes;
}

}  // namespace tessera
