#pragma once

#include <optional>
#include <string>

#include "tessera/planner/planner.hpp"

namespace tessera::planner {

struct DeviceDefaults {
  int64_t microbatch_tokens;  // A larger microbatch is no faster.
  int64_t logit_bytes;        // Enough tokens a block to hide one pass over the head's weights and their gradient.
  int64_t library_bytes;      // What libraries usually take outside the arena.
};
DeviceDefaults device_defaults(DeviceKind kind);

// What all of a request's plans share: the target, the precision and the cluster.
Plan base_plan(const PlanRequest& request);
bool uses_solver(const ParallelSettings& parallel);
std::shared_ptr<const Optimizer> optimizer_of(const PlanRequest& request);

// A parallel config is a Plan with only its mesh and schedule chosen. Lists those that the deck and the model allow,
// the simplest first. Refuses sizes that do not divide, and names those that would.
std::vector<Plan> list_parallel_configs(const PlanRequest& request);
// Keys that do nothing on this mesh, and tensor groups that cross nodes.
std::vector<std::string> mesh_warnings(const PlanRequest& request, const Plan& plan);

inline constexpr int64_t most_calls = int64_t{1} << 20;  // Microbatches times layers.

// For the plan's precision, mesh and microbatch size.
Graph graph_for(const PlanRequest& request, const Plan& plan);
// Rounds `wanted` up to a count that the plan's schedule takes.
Plan with_microbatches(Plan plan, int64_t wanted);
// Maps the ranks onto the mesh and lowers the graph.
PlannedModel compile(const PlanRequest& request, Plan plan, Graph graph);
// Simulates the step, records its times in the model, and returns its length.
double predict(const PlanRequest& request, const Cluster& rates, PlannedModel& model);

// What a rank may allocate.
class Budget {
 public:
  Budget(const PlanRequest& request, int64_t library_bytes);

  int64_t device_bytes() const { return device_; }
  // The share of its budget that the fullest pool would take.
  double fullness(double device_bytes, double host_bytes) const;
  bool allows(const CompiledModel& model) const;
  // What the model needs, by kind, and what would make it fit.
  std::string objection(const PlannedModel& model) const;

 private:
  std::vector<std::string> device_remedies(const PlannedModel& model) const;
  std::vector<std::string> host_remedies(const PlannedModel& model) const;

  const PlanRequest& request_;
  int64_t library_;
  double fill_;  // The share of the device's budget that a step may take.
  int64_t device_, host_, together_;
};

// The fastest plan on any of these configs, with its time and its runners-up. Refuses if none fits.
PlannedModel search_plans(const PlanRequest& request, std::vector<Plan> configs, const Cluster& rates,
                          int64_t library_bytes);
// The plan that needs least memory, whether or not it fits.
PlannedModel least_memory_plan(const PlanRequest& request, std::vector<Plan> configs, const Budget& budget);
// Whether the plan that needs least memory fits, judged by its first microbatches.
bool fits_at_all(const PlanRequest& request, std::vector<Plan> configs, const Budget& budget);
// A sentence on the fewest ranks, each with as much memory, on which the model fits.
std::string advise_on_ranks(const PlanRequest& request, int64_t library_bytes);

}  // namespace tessera::planner
