#pragma once

#include <set>

#include "../parts.hpp"

namespace tessera::planner {

// What a graph says of the meshes that it can have.
struct GraphOutline {
  explicit GraphOutline(const PlanRequest& request);

  int sections = 0;
  int64_t nodes = 0;
  std::set<int64_t> extents;  // Of all factors but the samples.
  int64_t tokens = 1;         // In a sample, or their worth in numbers.
  // The most samples in a microbatch that still make it faster.
  int64_t useful_samples = 1;
};

// As list_parallel_configs, for so many ranks. With `plainest`, one schedule for each mesh.
std::vector<Plan> list_parallel_configs(const PlanRequest& request, const GraphOutline& outline, int ranks,
                                        bool plainest);

}  // namespace tessera::planner
