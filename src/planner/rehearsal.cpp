#include <algorithm>
#include <utility>

#include "parts.hpp"
#include "tessera/graph/short_graph.hpp"
#include "tessera/pipeline/stages.hpp"
#include "tuning.hpp"

namespace tessera {

Graph planner::shortened(const Graph& whole, Plan& plan) {
  ShortGraph shorter =
      shorten(whole, std::max(static_cast<int>(plan.stage_starts.size()) + 1, 3), tuning::least_nodes_of_block);
  if (shorter.graph.sections.size() == whole.sections.size()) return whole;
  const std::vector<Strategy> strategies =
      std::exchange(plan.strategies, std::vector<Strategy>(shorter.graph.nodes.size()));
  for (size_t node = whole.nodes.size(); node-- > 0;) plan.strategies[shorter.node_of[node]] = strategies[node];
  for (const auto& [section, kind] : std::exchange(plan.recomputed, {}))
    plan.recomputed[shorter.section_of[section]] = kind;
  plan.stage_starts = balanced_cuts(shorter.graph, make_schedule(plan.schedule_request()));
  return std::move(shorter.graph);
}

CompiledModel plan_rehearsal(const PlanRequest& request, const PlannedModel& model) {
  Plan brief = planner::with_microbatches(model.plan, 1);
  const Graph graph = planner::shortened(planner::graph_for(request, brief), brief);
  const MemorySettings& memory = request.settings.memory;
  const auto budget = static_cast<double>(memory.device_budget.value_or(request.resources.device_bytes));
  const PlacementOptions low_memory = {
      .policy = "auto", .device_bytes = static_cast<int64_t>((1 - memory.warmup_non_model_data_ratio) * budget)};
  for (const PlacementOptions& placement : {low_memory, model.plan.placement}) {
    brief.placement = placement;
    CompiledModel rehearsal = planner::compile(request, brief, graph).compiled;
    if (rehearsal.device_bytes <= model.compiled.device_bytes && rehearsal.host_bytes <= model.compiled.host_bytes)
      return rehearsal;
  }
  return model.compiled;
}

}  // namespace tessera
