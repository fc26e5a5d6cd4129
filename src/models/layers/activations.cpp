// Layers that keep their input's shape and have no weights.
#include <limits>

#include "rows.hpp"

namespace tessera {
namespace {

using Function = ops::ActivationFunction;
using FormulaKind = ops::Formula::Kind;

template <Function function>
TensorId build_activation(At at) {
  return ops::activation(at.graph, "", at.x(), function);
}

TensorId apply_formula(At at, FormulaKind kind, double p = 0, double q = 0) {
  return ops::pointwise(at.graph, "", at.x(), {kind, static_cast<float>(p), static_cast<float>(q)});
}

template <FormulaKind kind>
TensorId build_formula(At at) {
  return apply_formula(at, kind);
}

TensorId build_clamp(At at) {
  constexpr double endless = std::numeric_limits<double>::infinity();
  const double least = at.has("min") ? at.real("min") : -endless, most = at.has("max") ? at.real("max") : endless;
  if (least > most) refuse_layer("has min = {}, which is above its max = {}", least, most);
  return apply_formula(at, FormulaKind::clamp, least, most);
}

TensorId build_dropout(At at) {
  if (!at.has("mask_axes")) return ops::dropout(at.graph, "", at.x(), at.real("rate"), at.request.seed);
  TensorType mask = at.graph.row_type(at.x());
  const int64_t axes = at.integer("mask_axes");
  if (axes > std::ssize(mask.shape))
    refuse_layer("has mask_axes = {}, but {} gives samples of shape {}", axes, at.layer.inputs.front(),
                 describe(mask.shape));
  std::fill(mask.shape.begin() + axes, mask.shape.end(), 1);
  const TensorId ones =
      ops::for_each_sample(at.graph, "ones", ops::table(at.graph, "one", mask, [](int64_t) { return 1; }));
  return ops::product(at.graph, "",
                      std::array{at.x(), ops::dropout(at.graph, "mask", ones, at.real("rate"), at.request.seed)});
}

}  // namespace

LayerRows activation_rows() {
  using namespace layer_key;
  using enum ValueKind;
  const ValueType fraction{.kind = real, .maximum = 1, .below_maximum = true};
  // clang-format off
  return {
      {{"relu", "nn.ReLU", {flag("inplace", "false", "Write the output over the input, if nothing else needs that")}},
       [](At at) { return ops::activation(at.graph, "", at.x(), Function::relu, at.flag("inplace")); }},
      {{"leaky_relu", "nn.LeakyReLU", {key("negative_slope", {real, -100, 100}, "0.01", "The slope below 0")}},
       [](At at) { return ops::leaky_relu(at.graph, "", at.x(), at.real("negative_slope")); }},
      {{"gelu", "nn.GELU"}, build_activation<Function::gelu>},
      {{"gelu_tanh", "nn.GELU with the tanh approximation"}, build_activation<Function::gelu_tanh>},
      {{"silu", "nn.SiLU"}, build_activation<Function::silu>},
      {{"tanh", "nn.Tanh"}, build_activation<Function::tanh>},
      {{"sigmoid", "nn.Sigmoid"}, build_activation<Function::sigmoid>},
      {{"elu", "nn.ELU", {key("alpha", any_real(), "1", "The factor below 0")}},
       [](At at) { return apply_formula(at, FormulaKind::elu, at.real("alpha")); }},
      {{"softplus", "nn.Softplus", {key("beta", {real, 1e-30, 1e30}, "1", "The sharpness of the bend")}},
       [](At at) { return apply_formula(at, FormulaKind::softplus, at.real("beta")); }},
      {{"softmax", "nn.Softmax", {dim("-1")}},
       [](At at) { return ops::softmax(at.graph, "", at.x(), at.integer("dim")); }},
      {{"affine", "factor times the input, plus offset",
        {key("factor", any_real(), "1", "What multiplies the input"), key("offset", any_real(), "0", "What is then added")}},
       [](At at) { return apply_formula(at, FormulaKind::affine, at.real("factor"), at.real("offset")); }},
      {{"power", "torch.pow", {key("exponent", any_real(), "", "The power to which the input is raised")}},
       [](At at) { return apply_formula(at, FormulaKind::power, at.real("exponent")); }},
      {{"clamp", "torch.clamp",
        {key("min", any_real(), "none", "The least output"), key("max", any_real(), "none", "The largest output")}},
       build_clamp},
      {{"exp", "torch.exp"}, build_formula<FormulaKind::exp>},
      {{"log", "torch.log"}, build_formula<FormulaKind::log>},
      {{"abs", "torch.abs"}, build_formula<FormulaKind::abs>},
      {{"sin", "torch.sin"}, build_formula<FormulaKind::sin>},
      {{"cos", "torch.cos"}, build_formula<FormulaKind::cos>},
      {{"dropout", "nn.Dropout",
        {key("rate", fraction, "0.5", "The share of elements that training zeroes"),
         key("mask_axes", {count, 0, 8}, "auto",
             "The mask varies only along so many of a sample's first axes: 0 for stochastic depth, 1 for whole channels")}},
       build_dropout},
  };
  // clang-format on
}

}  // namespace tessera
