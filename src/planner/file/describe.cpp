#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "plan_file.hpp"
#include "tessera/core/units.hpp"

namespace tessera {

const char* planner::recompute_word(const Plan& plan, const Graph& graph) {
  if (plan.recomputed.empty()) return "none";
  const int selective = count_recomputed(plan, true);
  if (plan.recomputed.size() < graph.sections.size()) return "partial";
  return selective == 0 ? "full" : selective == std::ssize(graph.sections) ? "selective" : "partial";
}

int planner::count_recomputed(const Plan& plan, bool selective) {
  return static_cast<int>(std::ranges::count_if(
      plan.recomputed, [&](const auto& own) { return (own.second == Recomputation::selective) == selective; }));
}

bool planner::splits_sequence(const Plan& plan) {
  return std::ranges::any_of(plan.strategies, [&](const Strategy& strategy) {
    return strategy.factors[plan.mesh.tensor_axis()] == FactorRule::sequence;
  });
}

planner::StateShares planner::shares_of(const CompiledModel& model) {
  StateShares sums;
  double weights = 0, elements = 0;
  for (size_t index = 0; index < model.chunk_pipeline_ranks.size(); ++index) {
    const Chunk& chunk = model.chunk_layout.chunks[index];
    const auto own_elements = static_cast<double>(chunk.elements);
    const double bytes = own_elements * static_cast<double>(size_of(chunk.compute));
    for (const int pipeline_rank : model.chunk_pipeline_ranks[index]) {
      const ChunkPlacement& placement = model.states[pipeline_rank].placements[index];
      weights += bytes;
      elements += chunk.frozen() ? 0 : own_elements;
      sums.sharded_weights += placement.weights != WeightPlacement::gathered ? bytes : 0;
      sums.offloaded_weights += placement.weights == WeightPlacement::host_shard ? bytes : 0;
      sums.offloaded_optimizer += placement.optimizer == Pool::host && !chunk.frozen() ? own_elements : 0;
    }
  }
  weights = std::max(weights, 1.0);
  return {sums.sharded_weights / weights, sums.offloaded_optimizer / std::max(elements, 1.0),
          sums.offloaded_weights / weights};
}

int64_t checkpoint_bytes(const Graph& graph, const OptimizerSettings& optimizer) {
  const std::shared_ptr<const Optimizer> rule = make_optimizer(optimizer);
  int64_t elements = 0;
  for (const StateTensor& state : graph.states) elements += state.stored ? element_count(state.stored->shape) : 0;
  for (const Parameter& parameter : graph.parameters) {
    if (parameter.group == ParameterGroup::base) continue;
    const int64_t copies = 1 + std::ssize(slots_of(rule.get(), parameter.group));
    for (const Piece& piece : parameter.pieces) elements += copies * element_count(piece.shape);
  }
  return elements * size_of(DType::f32);
}

int64_t base_bytes(const Graph& graph) {
  int64_t elements = 0;
  for (const Parameter& parameter : graph.parameters) {
    if (parameter.group != ParameterGroup::base) continue;
    for (const Piece& piece : parameter.pieces) elements += element_count(piece.shape);
  }
  return elements * size_of(DType::f32);
}

double peak_rate(const PlannedModel& model) {
  const Processor& device = model.rates.device;
  return is_bf16(model.plan.compute) ? std::max(device.bf16_peak, device.bf16_rate)
                                     : std::max(device.fp32_peak, device.fp32_rate);
}

std::vector<std::string> describe_plan(const PlannedModel& model) {
  const Plan& plan = model.plan;
  const CompiledModel& compiled = model.compiled;
  std::vector<std::string> lines = {fmt::format("{} data rank(s) x {} microbatch(es) x {} sample(s), {} a rank",
                                                plan.mesh.data(), plan.microbatches, plan.microbatch_size,
                                                format_bytes(compiled.device_bytes))};
  const auto splits_layer = [&](const Strategy& strategy) {
    const char factor = strategy.factors[plan.mesh.tensor_axis()];
    return factor != FactorRule::sample && factor != FactorRule::whole;
  };
  if (std::ranges::any_of(plan.strategies, splits_layer)) {
    lines.push_back(fmt::format("layers split over {} ranks", plan.mesh.tensor()));
  } else if (plan.mesh.tensor() > 1) {
    lines.push_back(fmt::format("no layer split over the {} tensor ranks, which divide samples or repeat work",
                                plan.mesh.tensor()));
  }
  if (plan.mesh.context() > 1) lines.push_back(fmt::format("each sample shared by {} ranks", plan.mesh.context()));
  if (plan.mesh.expert() > 1) lines.push_back(fmt::format("experts dealt out among {} ranks", plan.mesh.expert()));
  if (model.sharding == "solver") lines.emplace_back("each op's strategy is the solver's");
  if (plan.stage_starts.size() > 1) {
    std::vector<std::string> starts;
    starts.reserve(plan.stage_starts.size());
    for (const int section : plan.stage_starts) starts.push_back(compiled.graph.sections[section]);
    lines.push_back(fmt::format("{} over {} ranks, with stages from {}", plan.schedule, plan.mesh.pipeline,
                                fmt::join(starts, ", ")));
  }
  const int whole = planner::count_recomputed(plan, false), selective = planner::count_recomputed(plan, true);
  if (whole == std::ssize(compiled.graph.sections)) {
    lines.emplace_back("each block's activations are recomputed");
  } else if (whole > 0) {
    lines.push_back(fmt::format("the activations of {} of the model's parts are recomputed", whole));
  }
  if (selective > 0)
    lines.push_back(
        fmt::format("the outputs of norms and activations are recomputed in {} of the model's parts", selective));
  if (const planner::StateShares shares = planner::shares_of(compiled);
      shares.sharded_weights + shares.offloaded_optimizer > 0) {
    lines.push_back(
        fmt::format("{:.0f}% of weights gathered at need; on the host {:.0f}% of optimizer state and {:.0f}% of "
                    "weights, {} a rank, with {} copied a step",
                    100 * shares.sharded_weights, 100 * shares.offloaded_optimizer, 100 * shares.offloaded_weights,
                    format_bytes(compiled.host_bytes), format_bytes(compiled.offload_bytes)));
  }
  return lines;
}

}  // namespace tessera
