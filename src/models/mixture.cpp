#include "mixture.hpp"

#include "freeze.hpp"
#include "tessera/ops/arrays.hpp"

namespace tessera {
namespace {

// Its gate is one number a token, so it can act on the hidden features, before ranks sum their parts.
TensorId shared_expert(Graph& graph, const Architecture& model, Projections& projections, const std::string& prefix,
                       TensorId x, ops::ActivationFunction function) {
  const std::string own = prefix + "shared_expert";
  const Shape hidden{model.shared_expert_width};
  TensorId y = projections.project("ffn.shared.up", {{own + ".gate_proj", hidden}, {own + ".up_proj", hidden}}, x);
  y = ops::swiglu(graph, "ffn.shared.swiglu", y, function);
  TensorId gate = projections.project("ffn.shared.gate", {{own + "_gate", {1}}}, x, {.narrow = true});
  gate = ops::activation(graph, "ffn.shared.sigmoid", gate, ops::ActivationFunction::sigmoid);
  y = ops::product(graph, "ffn.shared.gated", std::array{y, gate});
  return projections.project("ffn.shared.down", {{own + ".down_proj", {model.width}}}, y, {.into_residual = true});
}

}  // namespace

TensorId add_mixture(Graph& graph, const ModelRequest& request, Projections& projections, const std::string& prefix,
                     TensorId x, ops::ActivationFunction function) {
  const Architecture& model = request.architecture;
  const int64_t count = model.experts, width = model.width, hidden = model.expert_width;
  double sparse_layers = 0;
  for (int64_t layer = 0; layer < model.layers; ++layer) sparse_layers += model.is_sparse(layer) ? 1 : 0;
  // Like the head, it scores classes, so Muon leaves it to AdamW.
  const TensorId router = add_parameter(graph, request, "ffn.router.weight", {{count, width}, request.compute},
                                        {{prefix + "gate.weight", {count, width}, 0, request.init_std}});
  const TensorId weights =
      ops::route(graph, "ffn.router", x, router,
                 {model.active_experts, model.normalizes_experts, request.balance_weight / sparse_layers});
  const auto stack = [&](const char* name, const char* leaf, int64_t parts, const Shape& matrix, bool into_residual) {
    Piece piece{prefix + leaf, {count, parts * matrix[0], matrix[1]}, 0, projections.deviation(into_residual)};
    piece.matrix = matrix;
    return projections.parameter(name, request.compute, {piece});
  };
  const TensorId up = stack("ffn.experts.up", "experts.gate_up_proj", 2, {hidden, width}, false);
  const TensorId down = stack("ffn.experts.down", "experts.down_proj", 1, {width, hidden}, true);
  const TensorId y =
      ops::experts(graph, "ffn.experts", x, weights, up, down, model.active_experts, function, 2 * request.logit_bytes);
  if (model.shared_expert_width == 0) return y;
  return ops::add(graph, "ffn.sum", y, shared_expert(graph, model, projections, prefix, x, function));
}

}  // namespace tessera
