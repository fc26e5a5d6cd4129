#include <fmt/format.h>

#include <algorithm>
#include <bit>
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

bool has_chunks(const PlannedModel& model) {
  return std::ranges::any_of(model.step().programs, [](const Program& program) {
    return std::ranges::any_of(program.buffers,
                               [](const auto& buffer) { return buffer.name.find(" in chunks") != std::string::npos; });
  });
}

// The share of the operations that context ranks do not split, and the op with most of them.
std::pair<double, std::string> work_on_whole_samples(const PlannedModel& model) {
  const Graph& graph = model.compiled.graph;
  const Axes axes = model.plan.mesh.context_axes();
  double sum = 0, most = 0;
  std::string largest;
  for (size_t index = 0; axes != 0 && index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    if (model.plan.strategies[index].factors[std::countr_zero(axes)] != FactorRule::whole) continue;
    const double own = node.op->cost(graph.types(node.inputs)).forward;
    sum += own;
    if (own > most) std::tie(most, largest) = std::pair(own, graph.full_name(node.outputs.front()));
  }
  return {sum > 0 ? sum / graph.cost().forward : 0, largest};
}

// The name of an 8-bit product that each tensor-parallel rank computes whole, if there is one.
std::string repeated_fp8_product(const PlannedModel& model) {
  const Graph& graph = model.compiled.graph;
  for (size_t index = 0; model.plan.mesh.tensor() > 1 && index < graph.nodes.size(); ++index) {
    const std::vector<TensorId>& outputs = graph.nodes[index].outputs;
    const auto is_narrow = [&](TensorId tensor) { return graph.type(tensor).dtype == DType::e4m3; };
    if (std::ranges::any_of(outputs, is_narrow) &&
        model.plan.strategies[index].factors[model.plan.mesh.tensor_axis()] == FactorRule::whole)
      return graph.full_name(outputs.front());
  }
  return {};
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
  if (const int ranks = plan.mesh.context(); ranks > 1 && !divides_sample(request, ranks)) {
    warnings.push_back(
        fmt::format("{}: parallel.context = {} divides no axis of a sample's {}, so those ranks repeat all work. "
                    "Choose a divisor of data.sequence_length, or of a side of the grid",
                    request.deck.origin("parallel.context"), ranks, describe(request.model.sample_sizes)));
  } else if (const auto [share, largest] = work_on_whole_samples(model); share > 0.1) {
    warnings.push_back(
        fmt::format("the {} context ranks each repeat {:.0f}% of a sample's work, most of all {}; `tessera plan "
                    "--explain` shows which ops they cannot split",
                    ranks, 100 * share, largest));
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
  if (plan.tensor_chunks > 1 && !has_chunks(model)) {
    warnings.push_back(
        fmt::format("{}: parallel.tensor_chunks has no effect on this plan. It needs a product in fp32 or bf16 beside "
                    "a collective, with tokens that divide into the chunks",
                    request.deck.origin("parallel.tensor_chunks")));
  }
  if (const std::string product = repeated_fp8_product(model); !product.empty() && !parallel.random_strategies) {
    warnings.push_back(
        fmt::format("each tensor-parallel rank repeats {}, since fp8 splits a product only into multiples of 128; bf16 "
                    "may be faster",
                    product));
  }
  if (request.settings.run.fp8 && plan.target.kind == DeviceKind::cuda && model.rates.device.fp8_rate == 0)
    warnings.emplace_back(
        "the cluster file has no fp8_rate, so fp8 is priced for a card that widens it, and is slower than bf16");
  if (blocks_attention(model)) {
    warnings.emplace_back(
        "at this sequence length, a deterministic backward pass of attention is several times slower than the fused "
        "one; run.deterministic = false avoids it");
  }
  return warnings;
}

}  // namespace tessera::planner
