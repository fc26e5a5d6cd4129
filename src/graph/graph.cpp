#include "tessera/graph/graph.hpp"

#include <algorithm>

#include "tessera/core/error.hpp"
#include "tessera/graph/differentiate.hpp"

namespace tessera {
namespace {

// The first operand that context ranks can share decides.
char context_factor_of(const Graph& graph, const Node& node) {
  for (const auto& [operands, tensors] :
       {std::pair(&node.rule.inputs, &node.inputs), {&node.rule.outputs, &node.outputs}}) {
    for (size_t index = 0; index < tensors->size(); ++index) {
      const std::optional<size_t> dimension = graph.context_dimension(tensors->at(index));
      const char factor = dimension ? operands->at(index).dimensions.at(*dimension).factor : FactorRule::whole;
      if (factor != FactorRule::whole) return factor;
    }
  }
  return node.op->context_factor();
}

bool has_parts(const FactorRule& rule) {
  return std::ranges::any_of(rule.inputs, [](const FactorRule::Operand& input) {
    return std::ranges::count(input.dimensions, FactorRule::part, &FactorRule::Dimension::factor) > 0;
  });
}

}  // namespace

Graph::Graph(int64_t samples, const std::string& first_section) : sections{first_section} {
  step = add_tensor("step", {{sizeof(StepValues) / sizeof(int32_t)}, DType::i32}, Role::feed);
  coordinates = add_tensor("coordinates", {{all_axes + 1}, DType::i32}, Role::feed);
  feeds.push_back({add_tensor(sample_index_feed, {{samples}, DType::i32}, Role::feed)});
}

void Graph::begin_section(const std::string& name) { sections.push_back(name); }

TensorId Graph::add_tensor(const std::string& name, const TensorType& type, Role role) {
  tensors.push_back({name, static_cast<int>(sections.size()) - 1, type, role});
  return static_cast<TensorId>(tensors.size()) - 1;
}

TensorId Graph::add_feed(const std::string& name, const TensorType& row, Feed feed) {
  TensorType rows = row;
  rows.shape.insert(rows.shape.begin(), samples());
  for (const Feed& known : feeds) {
    if (tensors[known.tensor].name != name) continue;
    if (type(known.tensor) != rows) fail("two ops want the feed {} with different shapes or types", name);
    return known.tensor;
  }
  feed.tensor = add_tensor(name, rows, Role::feed);
  tensors.back().section = 0;
  if (feed.streamed) feed.context_dimension = context_dimension(feed.tensor);
  return feeds.emplace_back(feed).tensor;
}

void Graph::add_result(const std::string& name, Result::Kind kind, TensorId tensor) {
  if (kind == Result::Kind::sum) {
    if (type(tensor).dtype != DType::f64) fail("the sum {} is not in fp64", name);
    tensors[tensor].role = Role::result;
  }
  results.push_back({.name = name,
                     .kind = kind,
                     .tensor = tensor,
                     .context_dimension = context.grid_rank > 0 ? context_dimension(tensor) : std::nullopt});
}

TensorId Graph::feed(const std::string& name) const {
  for (const Feed& known : feeds) {
    if (tensors[known.tensor].name == name) return known.tensor;
  }
  fail("the graph has no feed {}", name);
}

const Result& Graph::result(const std::string& name) const {
  const auto found = std::ranges::find(results, name, &Result::name);
  if (found == results.end()) fail("the graph has no result {}", name);
  return *found;
}

const Feed* Graph::find_feed(TensorId tensor) const {
  const auto found = std::ranges::find(feeds, tensor, &Feed::tensor);
  return found == feeds.end() ? nullptr : &*found;
}

std::optional<size_t> Graph::context_dimension(TensorId tensor) const {
  const Tensor& own = tensors.at(tensor);
  const size_t rank = own.type.shape.size();
  if (context.parts == 1 || rank < 2 || (own.role != Role::activation && own.role != Role::feed)) return std::nullopt;
  const bool is_sequence = own.dimension(1) == Dimension::sequence;
  if (!is_sequence && rank != context.grid_rank) return std::nullopt;
  const size_t dimension = is_sequence ? 1 : context.grid_dimension;
  return own.type.shape[dimension] % context.parts == 0 ? std::optional(dimension) : std::nullopt;
}

TensorType Graph::row_type(TensorId tensor) const {
  TensorType row = type(tensor);
  row.shape.erase(row.shape.begin());
  return row;
}

TensorId Graph::add_parameter(const std::string& name, const TensorType& type, std::vector<Piece> pieces,
                              std::optional<ParameterGroup> frozen) {
  Parameter parameter{.tensor = add_tensor(name, type, Role::parameter),
                      .group = frozen.value_or(ParameterGroup{}),
                      .pieces = std::move(pieces)};
  if (!frozen) {
    parameter.gradient = add_tensor(name + ".gradient", {type.shape, DType::f32}, Role::parameter_gradient);
    parameter.group = type.shape.size() >= 2 ? ParameterGroup::matrices : ParameterGroup::vectors;
  }
  return parameters.emplace_back(std::move(parameter)).tensor;
}

TensorId Graph::add_state(const std::string& name, const TensorType& type, std::optional<Piece> stored) {
  if (stored && type != TensorType{stored->shape, DType::f32})
    fail("the state {} is not fp32 in the shape that it is stored in", name);
  states.push_back({add_tensor(name, type, Role::state), std::move(stored)});
  return states.back().tensor;
}

TensorId Graph::add_ranges(const std::string& name, int64_t count) {
  return ranges.emplace_back(add_tensor(name, {{count, kernels::fp8_range.count}, DType::f32}, Role::state)).tensor;
}

TensorId Graph::add_constant(const std::string& name, const TensorType& type,
                             std::function<std::vector<std::byte>()> compute) {
  const TensorId tensor = add_tensor(name, type, Role::constant);
  constants.push_back({tensor, std::move(compute)});
  return tensor;
}

TensorId Graph::add_node(const std::string& name, std::shared_ptr<const Op> op, std::vector<TensorId> inputs,
                         const std::vector<TensorType>& output_types) {
  Node node{.name = name, .section = static_cast<int>(sections.size()) - 1, .rule = FactorRule::parse(op->rule())};
  node.rule.extents(types(inputs), output_types, fmt::format("{}.{}", sections.back(), name));
  node.op = std::move(op);
  node.inputs = std::move(inputs);
  for (size_t index = 0; index < output_types.size(); ++index) {
    const std::string own =
        index == 0 ? name : fmt::format("{}{}{}", name, name.empty() ? "" : ".", node.rule.outputs[index].name);
    node.outputs.push_back(add_tensor(own, output_types[index], Role::activation));
    tensors.back().leading = tensors[node.inputs.front()].leading;
    tensors.back().writer = static_cast<int>(nodes.size());
  }
  for (const TensorId input : node.inputs) ++tensors[input].readers;
  if (context.parts > 1) node.context_factor = has_parts(node.rule) ? FactorRule::part : context_factor_of(*this, node);
  nodes.push_back(std::move(node));
  return nodes.back().outputs.front();
}

std::vector<TensorType> Graph::types(std::span<const TensorId> ids) const {
  std::vector<TensorType> result;
  for (const TensorId id : ids) result.push_back(type(id));
  return result;
}

std::string Graph::full_name(TensorId tensor) const {
  const Tensor& own = tensors.at(tensor);
  return own.name.empty() ? sections.at(own.section) : fmt::format("{}.{}", sections.at(own.section), own.name);
}

int64_t Graph::parameter_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) {
    for (const Piece& piece : parameter.pieces) count = checked_add(count, element_count(piece.shape));
  }
  return count;
}

Cost Graph::cost() const {
  const std::vector<bool> needed = needs_gradients(*this);
  Cost total;
  for (const Node& node : nodes) {
    const Cost own = training_cost(*this, node, needed);
    total.forward += own.forward;
    total.backward += own.backward;
  }
  return total;
}

}  // namespace tessera
