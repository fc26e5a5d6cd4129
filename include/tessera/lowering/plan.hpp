#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tessera/machine/cluster.hpp"
#include "tessera/memory/placement.hpp"
#include "tessera/pipeline/schedule.hpp"
#include "tessera/sharding/strategy.hpp"

namespace tessera {

// What a section computes again in its backward pass, in place of keeping it.
enum class Recomputation : uint8_t {
  selective,  // What norms, activations and other cheap kernels give, and what was gathered.
  whole,      // All but its inputs.
  joined,     // Its inputs from the section before too, if that is whole or joined and in the same stage.
};
using Recomputed = std::map<int, Recomputation>;  // By section.

// The choices that change speed, memory and rounding, and never the mathematics.
struct Plan {
  Target target;
  DType compute = DType::f32;
  Mesh mesh;
  int64_t microbatch_size = 0;  // Of one data rank.
  int microbatches = 0;
  int64_t sample_group = 0;  // As GraphSource's, or 0 in a job that does not train.
  int64_t chunk_bytes = 0;
  bool search_chunk_bytes = false;   // Then chunk_bytes is an upper bound.
  std::vector<Strategy> strategies;  // One for each node.
  int tensor_chunks = 1;             // Of tokens, in which a forward product overlaps its collective.
  bool repeats_key_heads = true;     // For tensor ranks that outnumber them. Some saved plans do not.
  std::string schedule = "1f1b";
  std::optional<int> virtual_stages;
  std::vector<int> stage_starts = {0};  // Each stage's first section.
  Recomputed recomputed;
  int least_looped_microbatches = 8;  // A shorter step is written out in full.
  PlacementOptions placement;
  Cluster cluster = typical_cluster(target.kind);

  bool repeats_whole(int section) const {
    return recomputed.contains(section) && recomputed.at(section) != Recomputation::selective;
  }
  ScheduleRequest schedule_request() const { return {schedule, mesh.pipeline, microbatches, virtual_stages}; }
};

}  // namespace tessera
