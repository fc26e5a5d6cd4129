#include "tessera/sharding/strategy.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

namespace tessera {
namespace {

constexpr char whole = FactorRule::whole;

auto find_factor(const FactorRule::Operand& operand, char factor) {
  return std::ranges::find(operand.dimensions, factor, &FactorRule::Dimension::factor);
}

Layout layout_of(const FactorRule::Operand& operand, char factor, const Layout& without) {
  if (factor == whole) return Layout::replicated();
  const auto found = find_factor(operand, factor);
  if (found == operand.dimensions.end()) return without;
  Layout layout = Layout::split(static_cast<int>(found - operand.dimensions.begin()));
  if (found->segments.size() == 1) return layout;
  // In lowest terms, so that ops that count in heads and in features agree.
  const int64_t common =
      std::reduce(found->segments.begin(), found->segments.end(), int64_t{0}, std::gcd<int64_t, int64_t>);
  for (const int64_t segment : found->segments) layout.segments.push_back(segment / common);
  return layout;
}

std::map<char, int64_t> extents_of(const Graph& graph, const Node& node) {
  return node.rule.extents(graph.types(node.inputs), graph.types(node.outputs), node.name);
}

// `arriving` is the first input's layout on the tensor axis.
char megatron_factor(const Graph& graph, const Node& node, const Layout& arriving, int ranks, bool sequence_parallel) {
  std::map<char, int64_t> extents = extents_of(graph, node);
  const auto divides = [&](char factor) { return factor != whole && extents[factor] % ranks == 0; };
  const FactorRule::Operand& first = node.rule.inputs.front();
  if (arriving.kind == Layout::Kind::split) {
    const char factor = first.dimensions[arriving.dimension].factor;
    if (factor != FactorRule::sequence && divides(factor)) return factor;
  }
  for (size_t input = 0; input < node.inputs.size(); ++input) {
    if (graph.tensors[node.inputs[input]].role != Role::parameter) continue;
    for (const FactorRule::Dimension& dimension : node.rule.inputs[input].dimensions) {
      if (divides(dimension.factor) && find_factor(first, dimension.factor) == first.dimensions.end())
        return dimension.factor;
    }
  }
  const bool has_sequence = find_factor(first, FactorRule::sequence) != first.dimensions.end();
  return sequence_parallel && has_sequence && divides(FactorRule::sequence) ? FactorRule::sequence : whole;
}

}  // namespace

Sharding Strategy::input(const Node& node, size_t index) const {
  const auto on = [&](int axis) { return layout_of(node.rule.inputs[index], factors[axis], Layout::replicated()); };
  return {on(data_axis), on(tensor_axis)};
}

Sharding Strategy::output(const Node& node, size_t index) const {
  const auto on = [&](int axis) { return layout_of(node.rule.outputs[index], factors[axis], Layout::partial()); };
  return {on(data_axis), on(tensor_axis)};
}

Sharding Strategy::gradient(const Sharding& operand) const {
  const auto on = [&](int axis) { return factors[axis] == whole ? Layout::replicated() : operand[axis].of_gradient(); };
  return {on(data_axis), on(tensor_axis)};
}

std::vector<Strategy> strategies_of(const Graph& graph, const Node& node, const Mesh& mesh) {
  std::map<char, int64_t> extents = extents_of(graph, node);
  const auto choices = [&](int ranks) {
    std::vector<char> factors = {whole};
    for (const auto& [factor, extent] : extents) {
      if (ranks > 1 && extent % ranks == 0) factors.push_back(factor);
    }
    return factors;
  };
  std::vector<Strategy> strategies;
  for (const char on_data : choices(mesh.data)) {
    for (const char on_tensor : choices(mesh.tensor)) {
      if (on_data != on_tensor || on_data == whole || extents[on_data] % mesh.size(both_axes) == 0) {
        strategies.push_back({{on_data, on_tensor}});
      }
    }
  }
  return strategies;
}

std::vector<Strategy> megatron_strategies(const Graph& graph, const Mesh& mesh, bool sequence_parallel) {
  std::vector<Strategy> strategies;
  std::vector<Layout> layouts(graph.tensors.size());  // On the tensor axis.
  for (const Node& node : graph.nodes) {
    Strategy& strategy = strategies.emplace_back();
    if (mesh.data > 1) strategy.factors[data_axis] = FactorRule::sample;
    if (mesh.tensor == 1) continue;
    strategy.factors[tensor_axis] =
        megatron_factor(graph, node, layouts[node.inputs.front()], mesh.tensor, sequence_parallel);
    layouts[node.outputs.front()] = strategy.output(node, 0)[tensor_axis];
  }
  return strategies;
}

std::vector<Strategy> random_strategies(const Graph& graph, const Mesh& mesh, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<Strategy> strategies;
  for (const Node& node : graph.nodes) {
    const std::vector<Strategy> legal = strategies_of(graph, node, mesh);
    strategies.push_back(legal[random() % legal.size()]);
  }
  return strategies;
}

}  // namespace tessera
