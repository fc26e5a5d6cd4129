#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "parts.hpp"
#include "tessera/machine/kernel_time.hpp"

namespace tessera::planner {
namespace {

// Each node's ranks sit side by side, so a tensor axis stays within the nodes if it divides this.
int common_node_size(const std::vector<int>& nodes) {
  std::map<int, int> sizes;
  for (const int node : nodes) ++sizes[node];
  int divisor = 0;
  for (const auto& [node, size] : sizes) divisor = std::gcd(divisor, size);
  return divisor;
}

// Whether run.deterministic alone keeps some attention from its fused pass.
bool blocks_attention(const PlannedModel& model) {
  Target free_order = model.plan.target;
  free_order.deterministic = false;
  for (const Program& program : model.step().programs) {
    for (const Routine& routine : program.routines) {
      for (const Kernel& kernel : routine.kernels) {
        if (runs_blocked(kernel, model.plan.target) && !runs_blocked(kernel, free_order)) return true;
      }
    }
  }
  return false;
}

}  // namespace

std::vector<std::string> plan_warnings(const PlanRequest& request, const PlannedModel& model) {
  const Plan& plan = model.plan;
  const ParallelSettings& parallel = request.settings.parallel;
  std::vector<std::string> warnings;
  const auto idle = [&](bool condition, const char* key, const char* axis) {
    if (condition)
      warnings.push_back(
          fmt::format("{0}: {1} gains nothing on one {2} rank; set parallel.{2}", request.deck.origin(key), key, axis));
  };
  idle(plan.mesh.pipeline == 1 && !parallel.pipeline && parallel.schedule, "parallel.schedule", "pipeline");
  idle(plan.mesh.pipeline == 1 && !parallel.pipeline && parallel.virtual_stages, "parallel.virtual_stages", "pipeline");
  idle(plan.mesh.tensor() == 1 && !parallel.tensor && parallel.sequence_parallel.value_or(false),
       "parallel.sequence_parallel", "tensor");
  if (const double share = request.settings.memory.shard_param_frac; plan.mesh.ranks() == 1 && share > 0 && share < 1) {
    warnings.push_back(fmt::format("{}: memory.shard_param_frac has no effect on one rank",
                                   request.deck.origin("memory.shard_param_frac")));
  }
  if (parallel.tensor && !parallel.random_strategies && request.model.tensor_objection(plan.mesh.tensor())) {
    warnings.push_back(fmt::format(
        "{}: parallel.tensor = {} does not divide all of the model's head and feature counts, so ranks may repeat work",
        request.deck.origin("parallel.tensor"), plan.mesh.tensor()));
  }
  if (parallel.tensor && common_node_size(request.resources.nodes) % plan.mesh.tensor() != 0) {
    warnings.push_back(fmt::format(
        "groups of parallel.tensor = {} ranks reach across nodes, which is slow; let it divide a node's {} ranks",
        plan.mesh.tensor(), plan.cluster.node_devices));
  }
  if (request.training && request.settings.checkpoint.background == true) {
    const int64_t snapshot = snapshot_bytes(request, model), room = room_for_snapshot(request, model);
    if (snapshot > room) {
      warnings.push_back(fmt::format(
          "{}: checkpoint.background is true, but a rank's snapshot takes about {} and the host's budget has {} left, "
          "so training will refuse",
          request.deck.origin("checkpoint.background"), format_bytes(snapshot), format_bytes(room)));
    }
  }
  if (blocks_attention(model)) {
    warnings.emplace_back(
        "at this sequence length, a deterministic backward pass of attention is several times slower than the fused "
        "one; run.deterministic = false avoids it");
  }
  return warnings;
}

}  // namespace tessera::planner
