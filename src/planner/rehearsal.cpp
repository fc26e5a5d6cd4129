#include <algorithm>
#include <map>

#include "parts.hpp"
#include "tessera/pipeline/stages.hpp"

namespace tessera {

CompiledModel plan_rehearsal(const PlanRequest& request, const PlannedModel& model) {
  const Graph& whole = model.compiled.graph;
  Plan brief = planner::with_microbatches(model.plan, 1);
  PlanRequest shorter = request;
  // A network's layers all differ, and patterns of frozen or adapted tensors may name any block.
  const Settings& settings = request.settings;
  const auto names_blocks = [](const std::string& name) {
    return name.find_first_of("0123456789?[") != std::string::npos;
  };
  if (request.architecture.family != Family::network && settings.model.freeze.empty() &&
      std::ranges::none_of(settings.lora.targets, names_blocks) &&
      std::ranges::none_of(settings.lora.also_train, names_blocks))
    shorter.architecture.layers = std::min<int64_t>(request.architecture.layers, std::ssize(brief.stage_starts) + 1);
  const Graph graph = planner::graph_for(shorter, brief);
  if (graph.sections.size() < whole.sections.size()) {
    std::map<std::string, Strategy> strategies;
    for (size_t node = 0; node < whole.nodes.size(); ++node)
      strategies[whole.full_name(whole.nodes[node].outputs.front())] = model.plan.strategies[node];
    brief.strategies.clear();
    brief.recomputed.clear();
    for (const Node& node : graph.nodes) {
      brief.strategies.push_back(strategies.at(graph.full_name(node.outputs.front())));
      if (!model.plan.recomputed.empty()) brief.recomputed.insert(node.section);
    }
    brief.stage_starts = balanced_cuts(graph, make_schedule(brief.schedule_request()));
  }
  const MemorySettings& memory = request.settings.memory;
  const auto budget = static_cast<double>(memory.device_budget.value_or(request.resources.device_bytes));
  const PlacementOptions low_memory = {
      .policy = "auto", .device_bytes = static_cast<int64_t>((1 - memory.warmup_non_model_data_ratio) * budget)};
  for (const PlacementOptions& placement : {low_memory, model.plan.placement}) {
    brief.placement = placement;
    CompiledModel rehearsal = planner::compile(shorter, brief, graph).compiled;
    if (rehearsal.device_bytes <= model.compiled.device_bytes && rehearsal.host_bytes <= model.compiled.host_bytes)
      return rehearsal;
  }
  return model.compiled;
}

}  // namespace tessera
