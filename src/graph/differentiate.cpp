#include "tessera/graph/differentiate.hpp"

#include <algorithm>

#include "tessera/core/error.hpp"

namespace tessera {
namespace {

class Differentiator {
 public:
  explicit Differentiator(Graph& graph)
      : graph_(graph), needed_(needs_gradients(graph)), so_far_(graph.tensors.size(), no_tensor) {
    result_.of_node.resize(graph.nodes.size());
    result_.primal.resize(graph.tensors.size(), no_tensor);
    for (const Parameter& parameter : graph.parameters) {
      so_far_[parameter.tensor] = parameter.gradient;
      if (parameter.gradient != no_tensor) result_.primal[parameter.gradient] = parameter.tensor;
    }
  }

  Gradients run() {
    for (size_t node = graph_.nodes.size(); node-- > 0;) visit(graph_.nodes[node], result_.of_node[node]);
    return std::move(result_);
  }

 private:
  void visit(const Node& node, NodeGradients& gradients) {
    for (const TensorId output : node.outputs) gradients.outputs.push_back(so_far_[output]);
    const TensorId result = node.outputs.front();
    if (needed_[result] && so_far_[result] == no_tensor && graph_.tensors[result].role != Role::result) {
      fail("{} does not lead to the loss", graph_.full_name(result));
    }
    for (const TensorId input : node.inputs) {
      if (graph_.tensors[input].role != Role::activation || !needed_[input]) {
        gradients.inputs.push_back(so_far_[input]);
        continue;
      }
      TensorId gradient = add_gradient(input);
      gradients.inputs.push_back(gradient);
      if (so_far_[input] != no_tensor) {
        gradients.sums.push_back({so_far_[input], gradient, add_gradient(input)});
        gradient = gradients.sums.back().sum;
      }
      so_far_[input] = gradient;
    }
  }

  TensorId add_gradient(TensorId of) {
    Tensor gradient = graph_.tensors[of];
    gradient.name += ".gradient";
    graph_.tensors.push_back(std::move(gradient));
    result_.primal.push_back(of);
    return static_cast<TensorId>(graph_.tensors.size()) - 1;
  }

  Graph& graph_;
  std::vector<bool> needed_;
  std::vector<TensorId> so_far_;  // Each tensor's gradient from the readers visited until now.
  Gradients result_;
};

}  // namespace

std::vector<bool> needs_gradients(const Graph& graph) {
  std::vector<bool> needed(graph.tensors.size());
  for (const Parameter& parameter : graph.parameters) needed[parameter.tensor] = parameter.gradient != no_tensor;
  for (const Node& node : graph.nodes) {
    needed[node.outputs.front()] =
        std::ranges::any_of(node.inputs, [&](TensorId input) { return bool(needed[input]); });
  }
  return needed;
}

Cost training_cost(const Graph& graph, const Node& node, const std::vector<bool>& needed) {
  const std::vector<TensorType> types = graph.types(node.inputs);
  int possible = 0, wanted = 0;
  double share = 0;
  for (size_t index = 0; index < node.inputs.size(); ++index) {
    const TensorId input = node.inputs[index];
    const Role role = graph.tensors[input].role;
    const Feed* feed = graph.find_feed(input);
    if (role == Role::activation || role == Role::parameter || (feed != nullptr && feed->model_input)) ++possible;
    if (!needed[input]) continue;
    ++wanted;
    share += node.op->gradient_share(types, index);
  }
  const Cost whole = node.op->cost(types);
  return {whole.forward, share > 0 ? whole.backward * share : whole.backward * wanted / std::max(possible, 1)};
}

Gradients differentiate(Graph& graph) { return Differentiator(graph).run(); }

}  // namespace tessera
