#pragma once

#include <optional>
#include <string>

#include "tessera/planner/planner.hpp"

namespace tessera::planner {

struct DeviceDefaults {
  int64_t microbatch_tokens;  // A larger microbatch is no faster.
  int64_t logit_bytes;        // Enough tokens a block to hide one pass over the head's weights and their gradient.
  int64_t library_bytes;      // What libraries usually take outside the arena, beside their communicators.
  int64_t spare_bytes;        // Stays free even where a step may fill the whole budget, as libraries vary.
};
DeviceDefaults device_defaults(DeviceKind kind);
// With every communicator that the plan's mesh may have. Muon, and strategies other than Megatron's, use all-to-alls.
int64_t library_allowance(const PlanRequest& request, const Plan& plan, bool any_sharding);

// What all of a request's plans share: the target, the precision and the cluster.
Plan base_plan(const PlanRequest& request);
bool uses_solver(const ParallelSettings& parallel);
std::shared_ptr<const Optimizer> optimizer_of(const PlanRequest& request);

// A parallel config is a Plan with only its mesh and schedule chosen. Lists those that the deck and the model allow,
// the simplest first. Refuses sizes that do not divide, and names those that would.
std::vector<Plan> list_parallel_configs(const PlanRequest& request);
// An estimate of the largest rank's, for background saves.
int64_t snapshot_bytes(const PlanRequest& request, const PlannedModel& model);
// Keys that do nothing on this mesh, tensor groups that cross nodes, a snapshot without room, and slow attention.
std::vector<std::string> plan_warnings(const PlanRequest& request, const PlannedModel& model);

// For the plan's precision, mesh and microbatch size.
GraphShape shape_for(const PlanRequest& request, const Plan& plan);
Graph graph_for(const PlanRequest& request, const Plan& plan);
// Rounds `wanted` up to a count that the plan's schedule takes.
Plan with_microbatches(Plan plan, int64_t wanted);
// The same with as many as its microbatch size needs for a batch, in whole groups of samples.
Plan covering_batch(const Plan& plan, int64_t batch_size);
// The one with which the data ranks hold a group of samples between them.
int64_t least_microbatch_size(const Plan& plan);
// Leaves out the repeated sections that the plan's stages do not need, and fits the plan to what is left.
Graph shortened(const Graph& whole, Plan& plan);
// Whether so many context ranks can share a sample evenly.
bool divides_sample(const PlanRequest& request, int ranks);
// Maps the ranks onto the mesh and lowers the graph.
PlannedModel compile(const PlanRequest& request, Plan plan, Graph graph, Entries entries = Entries::all);
// Simulates the step, records its times in the model, and returns its length.
double predict(const PlanRequest& request, const Cluster& rates, PlannedModel& model);

// Automatic placement leaves a share of the budget spare. Unless the deck sets that share, it uses it if nothing else
// fits.
enum class Fill : uint8_t { usual, whole };

// What a rank may allocate.
class Budget {
 public:
  Budget(const PlanRequest& request, int64_t library_bytes, Fill fill);

  int64_t device_bytes() const { return device_; }
  int64_t host_bytes() const { return host_; }
  int64_t library_bytes() const { return library_; }
  // The share of its budget that the fullest pool would take.
  double fullness(double device_bytes, double host_bytes) const;
  // The bytes by which a pipeline rank is over it, or 0.
  double excess(const StateLayout& state) const;
  bool allows(const CompiledModel& model) const;
  // What the host has left beside the model.
  int64_t host_room(const CompiledModel& model) const;
  // What the model needs, by kind, and what would make it fit.
  std::string objection(const PlannedModel& model) const;

 private:
  std::vector<std::string> device_remedies(const PlannedModel& model) const;
  std::vector<std::string> host_remedies(const PlannedModel& model) const;

  const PlanRequest& request_;
  int64_t library_, beside_;  // The second includes what stays spare.
  double fill_;               // The share of the device's budget that a step may take.
  int64_t device_, host_, together_;
};

// The best plan on any of these configs, with its time and its runners-up. Refuses if none fits. Without
// `library_bytes`, each mesh gets its allowance.
PlannedModel search_plans(const PlanRequest& request, const std::vector<Plan>& configs, const Cluster& rates,
                          std::optional<int64_t> library_bytes);

}  // namespace tessera::planner
