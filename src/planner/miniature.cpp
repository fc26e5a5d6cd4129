#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "parts.hpp"
#include "tessera/core/progress.hpp"

namespace tessera {
namespace {

// In FLOPs of one step of the reference kernels: what it should take, and the most that it may. The second limit is
// only for a model that has no miniature within the first.
constexpr double usual_reference_work = 3e8;
constexpr std::array most_reference_work = {1e9, 5e9};
constexpr int64_t most_distinct_samples = 8;

// The ranks along the axes on which any op splits such a factor.
int64_t ranks_that_split(const Plan& plan, int first_axis, bool (*is_wanted)(char factor)) {
  int64_t ranks = 1;
  for (int axis = first_axis; axis < plan.mesh.axis_count(); ++axis) {
    if (std::ranges::any_of(plan.strategies, [&](const Strategy& own) { return is_wanted(own.factors.at(axis)); }))
      ranks *= plan.mesh.axes[axis].size;
  }
  return ranks;
}

bool is_sample(char factor) { return factor == FactorRule::sample; }
bool is_size(char factor) { return !is_sample(factor) && factor != FactorRule::whole && factor != FactorRule::partial; }

// An image that has shrunk to one pixel would leave windows and norms nothing to work on.
bool can_stand_for(const Graph& graph, const Graph& real, const Plan& plan) {
  if (graph.nodes.size() != real.nodes.size()) return false;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    if (std::ranges::count(strategies_of(graph, node, plan.mesh), plan.strategies[index]) == 0) return false;
    const Shape small = graph.type(node.outputs.front()).shape,
                large = real.type(real.nodes[index].outputs.front()).shape;
    for (size_t axis = 1; axis < small.size(); ++axis) {
      if (small[axis] < std::min<int64_t>(large[axis], 2)) return false;
    }
  }
  return true;
}

// The miniature has room for all, so where the plan may have to evict a copy, one variant always does.
std::vector<ChunkPlacement> kinds_of_placement(const CompiledModel& model) {
  std::vector<ChunkPlacement> kinds;
  const auto add = [&](const ChunkPlacement& kind) {
    if (std::ranges::count(kinds, kind) == 0) kinds.push_back(kind);
  };
  for (size_t chunk = 0; chunk < model.chunk_pipeline_ranks.size(); ++chunk) {
    for (const int holder : model.chunk_pipeline_ranks[chunk]) {
      ChunkPlacement kind = model.states[holder].placements[chunk];
      if (!is_trained(model.chunk_layout.chunks[chunk].group)) kind.optimizer = Pool::device;
      add(kind);
      if (kind.weights == WeightPlacement::gathered) continue;
      if (kind.keep_weights == KeepFor::while_room) kind.keep_weights = KeepFor::action;
      if (kind.keep_gradient == KeepFor::while_room) kind.keep_gradient = KeepFor::microbatch;
      add(kind);
    }
  }
  return kinds;
}

// Biases and adapters that start as zeros would leave terms out of the gradient.
Graph without_zeros(Graph graph) {
  for (Parameter& parameter : graph.parameters) {
    for (Piece& piece : parameter.pieces) {
      if (piece.constant == 0 && piece.deviation == 0) piece.deviation = 0.05;
    }
  }
  return graph;
}

OptimizerSettings revealing(OptimizerSettings optimizer) {
  optimizer.learning_rate = 0.1;
  optimizer.clip_norm = 1;
  optimizer.epsilon = 1;  // A small one turns the rounding of a gradient near zero into a whole update.
  optimizer.momentum = 0.9;
  optimizer.weight_decay = 0;
  return optimizer;
}

Plan small_steps(const PlannedModel& model) {
  Plan plan = model.plan;
  const int64_t unit =
      std::gcd(plan.microbatch_size, ranks_that_split(plan, std::popcount(plan.mesh.batch_axes()), is_sample));
  plan.microbatch_size = std::min(plan.microbatch_size, std::max<int64_t>(unit, 2));
  // Enough to fill the pipeline, and for a loop to turn.
  const int enough = 4 * plan.mesh.pipeline + Plan().least_looped_microbatches;
  plan.placement = {.reduce_gradients = plan.placement.reduce_gradients,
                    .max_prefetch = plan.placement.max_prefetch,
                    .pattern = kinds_of_placement(model.compiled)};
  plan.search_chunk_bytes = false;
  return planner::with_microbatches(plan, std::min(plan.microbatches, enough));
}

std::optional<Miniature> miniature_from(const PlanRequest& request, const GraphSource::Build& build, const Graph& real,
                                        Plan plan, double most_work) {
  GraphShape shape = planner::shape_for(request, plan);
  shape.logit_bytes = 16 * KiB;  // For several blocks.
  Graph graph;
  try {
    graph = build(shape);
  } catch (const Error&) {
    return std::nullopt;
  }
  if (!can_stand_for(graph, real, plan)) return std::nullopt;
  Plan alone = plan;
  graph = without_zeros(planner::shortened(graph, plan));
  const double work = (graph.cost().forward + graph.cost().backward) / static_cast<double>(shape.samples);
  if (work > most_work) return std::nullopt;
  const int64_t batch = shape.samples * (plan.sample_group > 0 ? 1 : plan.microbatches);
  shape.samples = std::clamp<int64_t>(std::llround(usual_reference_work / work), 1, most_distinct_samples);
  while (batch % shape.samples != 0) --shape.samples;
  shape.sizes_from_data = false;
  shape.context_parts = shape.head_parts = 1;
  Graph whole = build(shape);
  alone.strategies.resize(whole.nodes.size());
  whole = without_zeros(planner::shortened(whole, alone));
  alone = {.compute = plan.compute,
           .microbatch_size = shape.samples,
           .microbatches = 1,
           .chunk_bytes = GiB,
           .strategies = megatron_strategies(whole, {}, false)};

  const int64_t chunks = plan.mesh.size(all_axes) / plan.mesh.data() * plan.mesh.pipeline *
                         std::max<int64_t>(2 * std::ssize(plan.placement.pattern), 4);
  plan.chunk_bytes = std::max(graph.parameter_count() * size_of(plan.compute) / chunks, KiB);
  const OptimizerSettings settings = revealing(request.settings.optimizer);
  const std::shared_ptr<const Optimizer> optimizer = make_optimizer(settings);
  return Miniature{plan, lower(std::move(graph), plan, optimizer.get()), alone,
                   lower(std::move(whole), alone, optimizer.get()), settings};
}

}  // namespace

std::optional<Miniature> plan_miniature(const PlanRequest& request, const PlannedModel& model) {
  const Plan plan = small_steps(model);
  for (const double most_work : most_reference_work) {
    for (const GraphSource::Build& build : request.model.miniatures(ranks_that_split(plan, 0, is_size))) {
      heartbeat();
      if (auto found = miniature_from(request, build, model.compiled.graph, plan, most_work)) return found;
    }
  }
  return std::nullopt;
}

}  // namespace tessera
