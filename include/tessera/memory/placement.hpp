#pragma once

#include <cstdint>
#include <string>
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
  bool must_offload = false;  // Another pipeline rank steps its copy on the host, and copies must keep the same bits.
  bool frozen = false;        // It has no gradient and no optimizer, and its master weights take nothing of the device.
};

// One instruction of a step.
struct ProgramPoint {
  int action = 0, microbatch = 0;
  int visit = 0;  // Counts the sections that the step has entered: the measure of how far ahead a transfer starts.
  std::vector<int> weights, gradients;  // The chunks that it uses.
  int64_t other_bytes = 0;              // All that is live and is not model state.
};

struct AccessTrace {
  std::vector<ChunkBytes> chunks;
  std::vector<ProgramPoint> points;
};

enum class WeightPlacement : uint8_t { gathered, device_shard, host_shard };

// For how long a whole copy stays on the device after a use.
enum class KeepFor : uint8_t { step, while_room, microbatch, action };

struct ChunkPlacement {
  WeightPlacement weights = WeightPlacement::gathered;
  Pool optimizer = Pool::device;  // It is stepped there, and the gradient's shard is summed there.
  KeepFor keep_weights = KeepFor::action, keep_gradient = KeepFor::step;
};

struct PlacementOptions {
  std::string policy = "static";
  double shard_param_frac = 0, offload_optim_frac = 0, offload_param_frac = 0;
  // Auto: give up optimizer state before whole weights and gradients, which is best with many microbatches.
  bool prefer_whole_copies = false;
  ReduceGradients reduce_gradients = ReduceGradients::automatic;
  int max_prefetch = INT32_MAX;
  int64_t device_bytes = INT64_MAX;
};

// A policy gives each chunk's placement. Where nothing fits, it gives the placements that take least of the device.
using PlacementPolicy = std::vector<ChunkPlacement> (*)(const AccessTrace&, const PlacementOptions&);
// Refuses an unknown name, listing the known ones.
PlacementPolicy placement_policy(const std::string& name);

// What a chunk takes of the device throughout, and while each of its whole copies is there, staging included.
struct ChunkFootprint {
  int64_t lasting = 0, weights = 0, gradient = 0;
};
ChunkFootprint footprint(const ChunkBytes& chunk, const ChunkPlacement& placement);

// A whole copy of a chunk's weights or gradient on the device. It arrives before point `from`, leaves after its last
// use, and keeps its place through `until`, while that transfer runs.
struct Residency {
  int chunk = 0;
  bool gradient = false;
  int from = 0, first_use = 0, last_use = 0, until = 0;
};

struct Residencies {
  std::vector<Residency> residencies;  // In order of first use.
  int64_t peak_bytes = 0;              // Past the limit only if some point's own needs are.
};

// Where room is short, the copy whose next use is farthest away leaves. Spare room goes to starting transfers early.
Residencies plan_residencies(const AccessTrace& trace, const std::vector<ChunkPlacement>& placements,
                             const PlacementOptions& options);
// The room that is kept for transfers to run beside computation.
int64_t transfer_room(const AccessTrace& trace, const std::vector<ChunkPlacement>& placements,
                      const PlacementOptions& options);

}  // namespace tessera
