#pragma once

#include <memory>
#include <set>
#include <vector>

#include "graph_prices.hpp"
#include "tessera/pipeline/estimate.hpp"

// A step's time and memory in closed form: far quicker than lowering and simulating it.
namespace tessera::planner {

// A graph with its strategies, for one mesh and microbatch size.
struct PricedModel {
  std::vector<Strategy> strategies;
  std::vector<SectionPrice> sections;
  double feed_bytes = 0;        // Of one microbatch.
  bool solved = false;          // The strategies are the solver's, and not megatron's.
  bool whole_sequence = false;  // Megatron's without sequence parallelism, where the deck allows both forms.
};

struct Cuts {
  std::vector<int> starts;
  std::vector<std::vector<int>> stages;  // By pipeline rank.
  int copies = 1;                        // How many pipeline ranks hold each stage.
  bool splits_backward = false;
};

struct Estimate {
  // Seconds of the step. Communication counts only where computation does not hide it.
  double kernels = 0, recomputation = 0, conversions = 0, messages = 0, idle = 0, reductions = 0, offload = 0;
  double device_bytes = 0, host_bytes = 0;  // The most of any rank.

  double seconds() const { return kernels + recomputation + conversions + messages + idle + reductions + offload; }
};

// A plan that has not been lowered.
struct Candidate {
  const Plan* config = nullptr;  // Its mesh and schedule.
  std::shared_ptr<const PricedModel> model;
  std::shared_ptr<const Cuts> cuts;
  int microbatches = 0;
  int64_t microbatch_size = 0;
  PlacementOptions placement;
  Recompute recompute{};  // `automatic` takes as few blocks as the placement's limit needs.
  bool small_chunks = false;
  int placement_index = 0;  // Among the placements tried. 0 keeps all state in place, or is the deck's.
  Estimate estimate;

  ScheduleRequest schedule_request() const {
    return {config->schedule, config->mesh.pipeline, microbatches, config->virtual_stages};
  }
};

struct DetailedEstimate {
  Estimate estimate;
  std::set<int> recomputed;
  std::vector<double> device_bytes;  // By pipeline rank, without the corrections.
};

// `corrections` is empty, or has for each pipeline rank the bytes by which a lowered program exceeded the estimate.
DetailedEstimate estimate_step(const Candidate& candidate, const Cluster& rates, bool training,
                               const std::vector<double>& corrections = {});

// Cuts near the candidate's under which no pipeline rank needs more than `goal` bytes, or that come closest.
std::shared_ptr<const Cuts> rebalance_cuts(Candidate candidate, const Cluster& rates, bool training, double goal);

}  // namespace tessera::planner
