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
  if (operand.linear && factor == FactorRule::partial) return Layout::partial();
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

using Extents = std::map<char, int64_t>;

Extents extents_of(const Graph& graph, const Node& node) {
  return node.rule.extents(graph.types(node.inputs), graph.types(node.outputs), node.name);
}

bool takes_partial_sums(const Graph& graph, const Node& node);

bool may_be_partial(const Graph& graph, const Tensor& tensor) {
  if (tensor.writer < 0) return tensor.role == Role::activation;
  const Node& writer = graph.nodes[tensor.writer];
  const FactorRule::Operand& output = writer.rule.outputs.front();
  const auto is_summed = [&](const FactorRule::Dimension& dimension) {
    return dimension.factor != whole && find_factor(output, dimension.factor) == output.dimensions.end();
  };
  const auto has_sum = [&](const FactorRule::Operand& input) {
    return std::ranges::any_of(input.dimensions, is_summed);
  };
  return std::ranges::any_of(writer.rule.inputs, has_sum) || takes_partial_sums(graph, writer);
}

// Not if another op reads an input too, since that one needs it reduced anyway.
bool takes_partial_sums(const Graph& graph, const Node& node) {
  for (size_t index = 0; index < node.inputs.size(); ++index) {
    const Tensor& input = graph.tensors[node.inputs[index]];
    if (node.rule.inputs[index].linear && (input.readers > 1 || !may_be_partial(graph, input))) return false;
  }
  return std::ranges::any_of(node.rule.inputs, &FactorRule::Operand::linear);
}

// Takes its share from `extents`.
char split_by_context(const Node& node, Extents& extents, int ranks) {
  if (node.context_factor == whole || extents.at(node.context_factor) % ranks != 0) return whole;
  extents[node.context_factor] /= ranks;
  return node.context_factor;
}

// Appends each way to fill in the axes from this one on. `extents` are what the earlier axes have left.
void add_strategies(std::vector<Strategy>& found, Strategy strategy, const Node& node, const Mesh& mesh, int axis,
                    const Extents& extents, bool partial) {
  if (axis == mesh.axis_count()) return found.push_back(strategy);
  const MeshAxis& own = mesh.axes[axis];
  if (own.splits_samples) {
    Extents left = extents;
    strategy.factors[axis] = split_by_context(node, left, own.size);
    return add_strategies(found, strategy, node, mesh, axis + 1, left, partial);
  }
  const bool deals = own.deals_experts && extents.contains(FactorRule::expert);
  if (!deals) add_strategies(found, strategy, node, mesh, axis + 1, extents, partial);
  if (own.size == 1) return;
  for (const auto& [factor, extent] : extents) {
    if ((factor == FactorRule::expert) != deals || factor == FactorRule::part) continue;
    if (extent % own.size != 0 || (!own.factors.empty() && own.factors.find(factor) == std::string::npos)) continue;
    Extents left = extents;
    left[factor] /= own.size;
    strategy.factors[axis] = factor;
    add_strategies(found, strategy, node, mesh, axis + 1, left, partial);
  }
  strategy.factors[axis] = FactorRule::partial;
  if (partial && own.factors.empty()) add_strategies(found, strategy, node, mesh, axis + 1, extents, partial);
}

// `layouts` are the tensors' on the tensor axis.
char megatron_factor(const Graph& graph, const Node& node, const std::vector<Layout>& layouts, Extents extents,
                     int ranks, bool sequence_parallel) {
  const auto is_partial = [&](TensorId input) { return layouts[input].kind == Layout::Kind::partial; };
  if (std::ranges::all_of(node.inputs, is_partial) && takes_partial_sums(graph, node)) return FactorRule::partial;
  const auto divides = [&](char factor) {
    return factor != whole && factor != FactorRule::expert && factor != FactorRule::part &&
           extents[factor] % ranks == 0;
  };
  const Layout& arriving = layouts[node.inputs.front()];
  const FactorRule::Operand& first = node.rule.inputs.front();
  if (arriving.kind == Layout::Kind::split) {
    const char factor = first.dimensions[arriving.dimension].factor;
    if (factor != FactorRule::sequence && divides(factor)) return factor;
  }
  // Heads that have just been repeated arrive whole.
  const bool on_tokens = graph.tensors[node.inputs.front()].dimension(1) == Dimension::sequence;
  if (on_tokens && find_factor(first, 'k') != first.dimensions.end() && divides('k')) return 'k';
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

Sharding sharding_of(const FactorRule::Operand& operand, const Strategy& strategy, const Layout& without) {
  Sharding sharding;
  for (int axis = 0; axis < most_axes; ++axis) sharding[axis] = layout_of(operand, strategy.factors[axis], without);
  return sharding;
}

}  // namespace

Sharding Strategy::input(const Node& node, size_t index) const {
  return sharding_of(node.rule.inputs[index], *this, Layout::replicated());
}

Sharding Strategy::output(const Node& node, size_t index) const {
  return sharding_of(node.rule.outputs[index], *this, Layout::partial());
}

Sharding Strategy::gradient(const Sharding& operand) const {
  Sharding sharding;
  for (int axis = 0; axis < most_axes; ++axis) {
    if (factors[axis] != whole) sharding[axis] = operand[axis].of_gradient();
  }
  return sharding;
}

std::string Strategy::name(const Mesh& mesh) const {
  std::string text = {factors[0]};
  for (int axis = 1; axis < mesh.axis_count(); ++axis) text += {' ', factors[axis]};
  return text;
}

std::vector<Strategy> strategies_of(const Graph& graph, const Node& node, const Mesh& mesh) {
  std::vector<Strategy> strategies;
  add_strategies(strategies, {}, node, mesh, 0, extents_of(graph, node), takes_partial_sums(graph, node));
  return strategies;
}

std::vector<Strategy> megatron_strategies(const Graph& graph, const Mesh& mesh, bool sequence_parallel) {
  const int tensor_axis = mesh.tensor_axis();
  std::vector<Strategy> strategies;
  std::vector<Layout> layouts(graph.tensors.size());
  for (const Node& node : graph.nodes) {
    Strategy& strategy = strategies.emplace_back();
    if (mesh.data() > 1) strategy.factors[data_axis] = FactorRule::sample;
    if (mesh.size(~only(data_axis)) == 1 && mesh.expert() == 1) continue;
    Extents extents = extents_of(graph, node);
    const auto deals = [&](int axis) { return mesh.axes[axis].deals_experts && extents.contains(FactorRule::expert); };
    if (deals(data_axis)) strategy.factors[data_axis] = FactorRule::expert;
    for (int axis = data_axis + 1; axis < tensor_axis; ++axis) {
      const MeshAxis& own = mesh.axes[axis];
      if (own.splits_samples) strategy.factors[axis] = split_by_context(node, extents, own.size);
      const auto factor = std::ranges::find_if(
          own.factors, [&](char letter) { return extents.contains(letter) && extents[letter] % own.size == 0; });
      if (own.size == 1 || factor == own.factors.end()) continue;
      strategy.factors[axis] = *factor;
      extents[*factor] /= own.size;
    }
    if (mesh.tensor() == 1) continue;
    strategy.factors[tensor_axis] = deals(tensor_axis) ? FactorRule::expert
                                                       : megatron_factor(graph, node, layouts, std::move(extents),
                                                                         mesh.tensor(), sequence_parallel);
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
