// Layers that multiply matrices.
#include <algorithm>

#include "rows.hpp"

namespace tessera {
namespace {

// Queries, keys and values are each split by heads.
ops::Segments segments_of(At at, int64_t features) {
  const auto attends = [&](const Layer& other) {
    return other.type == "attention" && other.inputs.front() == at.layer.name;
  };
  const bool gives_qkv = features % 3 == 0 && std::ranges::any_of(at.request.architecture.network.layers, attends);
  return gives_qkv ? ops::Segments{1, 1, 1} : ops::Segments{1};
}

TensorId build_linear(At at) {
  const int64_t in = at.x_shape().back(), out = at.integer("features");
  const ops::Segments segments = segments_of(at, out);
  const TensorId weight = at.uniform("weight", {out, in}, in);
  const TensorId y = ops::linear(at.graph, "", at.x(), weight, ops::WeightOrder::out_in, segments);
  return at.flag("bias") ? ops::bias(at.graph, "biased", y, at.uniform("bias", {out}, in), segments) : y;
}

TensorId build_attention(At at) {
  const Shape shape = at.graph.row_type(at.x()).shape;
  const int64_t heads = at.integer("heads");
  if (shape.size() != 2 || shape[1] % (3 * heads) != 0) {
    refuse_layer(
        "takes samples of shape [positions, features], with queries, keys and values for its {} heads side by "
        "side, but {} gives samples of shape {}",
        heads, at.layer.inputs.front(), describe(shape));
  }
  return ops::attention(at.graph, "", at.x(), {.width = shape[1] / (3 * heads)},
                        {.causal = at.flag("causal"), .scale = at.has("score_scale") ? at.real("score_scale") : 0});
}

}  // namespace

LayerRows product_rows() {
  using namespace layer_key;
  const ValueType positive{ValueKind::real, 1e-30, 1e30};
  // clang-format off
  return {
      {{"linear", "nn.Linear, on the last axis",
        with_weights({key("features", width(), "", "Size of the output's last axis"), bias()})},
       build_linear},
      {{"attention", "Self-attention on [positions, features], which hold all queries, all keys and then all values",
        {key("heads", {ValueKind::count, 1, 1 << 14}, "", "Attention heads"),
         flag("causal", "false", "A position sees no later one"),
         key("score_scale", positive, "auto", "The factor on the scores. auto is 1/sqrt of a head's width")}},
       build_attention},
      {{"matmul", "torch.matmul of two inputs", {}, LayerKind::Inputs::two},
       [](At at) { return ops::matmul(at.graph, "", at.inputs[0], at.inputs[1]); }},
  };
  // clang-format on
}

}  // namespace tessera
