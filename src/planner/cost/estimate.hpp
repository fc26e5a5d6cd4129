#pragma once

#include <memory>
#include <set>
#include <vector>

#include "graph_prices.hpp"
#include "tessera/pipeline/outline.hpp"

// A step's time and memory in closed form: far quicker than lowering and simulating it.
namespace tessera::planner {

// A graph with its strategies, for one mesh and microbatch size.
struct PricedModel {
  std::vector<Strategy> strategies;
  std::vector<SectionPrice> sections;
  double feed_bytes = 0;        // Of one microbatch.
  bool solved = false;          // Otherwise megatron's,
  bool whole_sequence = false;  // and this is its form without sequence parallelism, where the deck allows both.
};

struct Cuts {
  std::vector<int> starts;
  std::vector<std::vector<int>> stages;  // By device.
  int copies = 1;                        // How many devices hold each stage.
  bool splits_backward = false;
};

struct Estimate {
  // Of the step's time. Only what computation does not hide counts.
  double kernels = 0, recomputation = 0, conversions = 0, messages = 0, idle = 0, reductions = 0, offload = 0;
  double device_bytes = 0, host_bytes = 0;  // The most of any rank.

  double seconds() const { return kernels + recomputation + conversions + messages + idle + reductions + offload; }
};

// A plan that has not been lowered.
struct Candidate {
  const Plan* layout = nullptr;  // Its mesh and schedule.
  std::shared_ptr<const PricedModel> model;
  std::shared_ptr<const Cuts> cuts;
  int microbatches = 0;
  int64_t microbatch_size = 0;
  PlacementOptions placement;
  Recompute recompute{};  // `automatic` takes as few blocks as the placement's limit needs.
  bool small_chunks = false;
  int regime = 0;  // Counts the placements that are tried. The first keeps all state in place, or is the deck's.
  Estimate estimate;

  ScheduleRequest schedule_request() const {
    return {layout->schedule, layout->mesh.pipeline, microbatches, layout->virtual_stages};
  }
};

struct DetailedEstimate {
  Estimate estimate;
  std::set<int> recomputed;
  std::vector<double> device_bytes;  // By device, without the corrections.
};

// `corrections` has, for each device or for none, what a lowered program has shown the estimate to lack.
DetailedEstimate estimate_step(const Candidate& candidate, const Cluster& rates, bool training,
                               const std::vector<double>& corrections = {});

// Cuts near the candidate's under which no device needs more than `goal` bytes, or the fullest as few as they can.
std::shared_ptr<const Cuts> relieving_cuts(Candidate candidate, const Cluster& rates, bool training, double goal);

}  // namespace tessera::planner
