#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "tessera/deck/settings.hpp"
#include "tessera/program/program.hpp"

// Where each chunk lives between uses, and when it is whole on the device. All of it is known before the first step.
namespace tessera {

struct ChunkBytes {
  int ranks = 1;
  int64_t weights = 0, gradient = 0;  // Whole. A chunk of another pipeline rank has none of either.
  int64_t optimizer = 0;              // This rank's master weights and optimizer slots.
  bool weights_are_master = false;    // In fp32, a shard and its master are one where they live together.
  bool must_offload = false;  // Another pipeline rank updates its replica on the host, and their bits must match.
  bool frozen = false;        // No gradient or optimizer state, and no device memory for master weights.
};

// One instruction of a step.
struct ProgramPoint {
  int action = 0, microbatch = 0;
  int visit = 0;                        // Sections entered so far in the step: the unit of prefetch distance.
  std::vector<int> weights, gradients;  // The chunks that it uses.
  int64_t other_bytes = 0;              // Live bytes other than model state.
};

struct AccessTrace {
  std::vector<ChunkBytes> chunks;
  std::vector<ProgramPoint> points;
  Range loop;  // The points that are repeated, if any.
};

enum class WeightPlacement : uint8_t { gathered, device_shard, host_shard };

// For how long a whole copy stays on the device after a use.
enum class KeepFor : uint8_t { step, while_room, microbatch, action };

struct ChunkPlacement {
  WeightPlacement weights = WeightPlacement::gathered;
  Pool optimizer = Pool::device;  // Where the update runs and the gradient's shard is accumulated.
  KeepFor keep_weights = KeepFor::action, keep_gradient = KeepFor::step;

  bool operator==(const ChunkPlacement&) const = default;
};

struct PlacementOptions {
  std::string policy = "static";
  double shard_param_frac = 0, offload_optim_frac = 0, offload_param_frac = 0;
  // For auto: offload optimizer state before sharding weights and gradients. Best with many microbatches.
  bool prefer_whole_copies = false;
  ReduceGradients reduce_gradients = ReduceGradients::automatic;
  int max_prefetch = INT32_MAX;
  int64_t device_bytes = INT64_MAX;
  // For static: the chunks take these in turn, in place of the fractions. A check's miniature imitates a plan so.
  std::vector<ChunkPlacement> pattern;

  bool operator==(const PlacementOptions&) const = default;
};

// A policy gives each chunk's placement. Where nothing fits, it gives the placements that take the least device memory.
using PlacementPolicy = std::vector<ChunkPlacement> (*)(const AccessTrace&, const PlacementOptions&);
// Refuses an unknown name, listing the known ones.
PlacementPolicy placement_policy(const std::string& name);

// What a planner may try under the deck's options. The first moves least state.
std::vector<PlacementOptions> placement_candidates(const PlacementOptions& options);

// Placements, each with its share of a rank's state.
using PlacementMix = std::vector<std::pair<double, ChunkPlacement>>;
// The policy goes from each of these to the next, a chunk at a time, until the device has room for what it reserves.
std::vector<PlacementMix> placement_path(const PlacementOptions& options);
// The nearest placement that this chunk can have.
ChunkPlacement settled(ChunkPlacement placement, const ChunkBytes& chunk, const PlacementOptions& options);

struct ChunkFootprint {
  // On the device: for the whole step, and while its whole weights or gradient are resident, staging included.
  int64_t lasting = 0, weights = 0, gradient = 0;
  int64_t gradient_sum = 0;  // The part of `lasting` that is free until the first reduction.
  int64_t host = 0;
};
ChunkFootprint footprint(const ChunkBytes& chunk, const ChunkPlacement& placement);
// Whether a policy counts the whole gradient as lasting.
bool reserves_gradient(const ChunkPlacement& placement, const PlacementOptions& options);

// A whole copy of a chunk's weights or gradient on the device. It arrives before point `from`, leaves after its last
// use, and keeps its place through `until`, while that transfer runs.
struct Residency {
  int chunk = 0;
  bool gradient = false;
  int from = 0, first_use = 0, last_use = 0, until = 0;

  bool operator==(const Residency&) const = default;
};

struct Residencies {
  std::vector<Residency> residencies;  // In order of first use.
  int64_t peak_bytes = 0;              // Exceeds the limit only if a single point's needs do.
};

// When memory is short, evicts the copy whose next use is farthest away. Spare memory goes to prefetching. The same
// copies are resident at both ends of a loop.
Residencies plan_residencies(const AccessTrace& trace, const std::vector<ChunkPlacement>& placements,
                             const PlacementOptions& options);
// The bytes reserved so that transfers can overlap computation.
int64_t transfer_room(const AccessTrace& trace, const std::vector<ChunkPlacement>& placements,
                      const PlacementOptions& options);

}  // namespace tessera
