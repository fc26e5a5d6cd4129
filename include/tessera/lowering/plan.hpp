#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tessera/machine/cluster.hpp"
#include "tessera/memory/placement.hpp"
#include "tessera/pipeline/schedule.hpp"
#include "tessera/sharding/strategy.hpp"

namespace tessera {

// The choices that change speed, memory and rounding, and never the mathematics.
struct Plan {
  Target target;
  DType compute = DType::f32;
  Mesh mesh;
  int64_t microbatch_size = 0;  // Of one data rank.
  int microbatches = 0;
  int64_t chunk_bytes = 0;
  bool search_chunk_bytes = false;   // Then chunk_bytes is an upper bound.
  std::vector<Strategy> strategies;  // One for each node.
  std::string schedule = "1f1b";
  std::optional<int> virtual_stages;
  std::vector<int> stage_starts = {0};  // Each stage's first section.
  std::set<int> recomputed;             // Sections that keep only their inputs, and run their forward pass again.
  PlacementOptions placement;
  Cluster cluster = typical_cluster(target.kind);

  ScheduleRequest schedule_request() const { return {schedule, mesh.pipeline, microbatches, virtual_stages}; }
};

}  // namespace tessera
