// The table of layers. A new type is a row here and its op, which checks the shapes.
#include <algorithm>

#include "layer_builder.hpp"
#include "tessera/core/error.hpp"
#include "tessera/models/layers.hpp"
#include "tessera/ops/ops.hpp"

namespace tessera {
namespace {

using At = const LayerBuilder&;
using Function = ops::ActivationFunction;

struct LayerRow {
  LayerKind kind;
  TensorId (*build)(At);
};

ops::Window window_of(At at) {
  return {at.list("kernel"), at.list("stride"),
          at.layer.attributes.contains("padding") ? at.list("padding") : Shape{0, 0}};
}

TensorId build_linear(At at) {
  const int64_t in = at.x_shape().back(), out = at.integer("features");
  const TensorId y = ops::linear(at.graph, "", at.x(), at.uniform("weight", {out, in}, in), ops::WeightOrder::out_in);
  return at.flag("bias") ? ops::bias(at.graph, "biased", y, at.uniform("bias", {out}, in)) : y;
}

TensorId build_conv2d(At at) {
  const ops::Window window = window_of(at);
  const int64_t out = at.integer("channels");
  const Shape shape{out, at.x_shape()[1], window.kernel[0], window.kernel[1]};
  const int64_t fan_in = element_count(shape) / out;
  const TensorId y = ops::convolution(at.graph, "", at.x(), at.uniform("weight", shape, fan_in), window);
  return at.flag("bias") ? ops::channel_bias(at.graph, "biased", y, at.uniform("bias", {out}, fan_in)) : y;
}

template <Function function>
TensorId build_activation(At at) {
  return ops::activation(at.graph, "", at.x(), function);
}

std::array<TensorId, 2> gain_and_bias(At at, int64_t size) {
  return {at.parameter("weight", DType::f32, {.shape = {size}, .constant = 1}),
          at.parameter("bias", DType::f32, {.shape = {size}})};
}

TensorId build_layer_norm(At at) {
  const auto [gain, bias] = gain_and_bias(at, at.x_shape().back());
  return ops::layer_norm(at.graph, "", at.x(), gain, bias, at.request.architecture.norm_epsilon, at.request.compute);
}

TensorId build_group_norm(At at) {
  const auto [gain, bias] = gain_and_bias(at, at.x_shape()[1]);
  return ops::group_norm(at.graph, "", at.x(), gain, bias, at.integer("groups"), at.request.architecture.norm_epsilon);
}

// An empty default makes the key required.
Key key(const std::string& leaf, const ValueType& type, std::string_view fallback, std::string_view meaning) {
  return {"layer.NAME." + leaf, type, fallback, KeyRole::architecture, meaning};
}

std::vector<LayerRow> make_rows() {
  using enum ValueKind;
  const ValueType width{count, 1, 1 << 24}, extent{pair, 1, 1 << 14};
  const ValueType fraction{.kind = real, .maximum = 1, .below_maximum = true};
  const Key bias = key("bias", {boolean}, "true", "Add the parameter NAME.bias");
  const Key kernel = key("kernel", extent, "", "Size of the window");
  const auto stride = [&](const char* fallback) { return key("stride", extent, fallback, "Distance between windows"); };
  const auto dim = [](const char* fallback) {
    return key("dim", {integer, -16, 16}, fallback, "An axis: 0 is the batch, and -1 the last");
  };
  // clang-format off
  return {
      {{"linear", "nn.Linear, on the last axis", {key("features", width, "", "Size of the output's last axis"), bias}},
       build_linear},
      {{"conv2d", "nn.Conv2d",
        {key("channels", width, "", "Channels of the output"), kernel, stride("1"),
         key("padding", {pair, 0, 1 << 14}, "0", "Zeros on each side of the image"), bias}},
       build_conv2d},
      {{"max_pool", "nn.MaxPool2d", {kernel, stride("kernel")}},
       [](At at) { return ops::max_pool(at.graph, "", at.x(), window_of(at)); }},
      {{"avg_pool", "nn.AvgPool2d", {kernel, stride("kernel")}},
       [](At at) { return ops::avg_pool(at.graph, "", at.x(), window_of(at)); }},
      {{"upsample", "nn.Upsample of an image, to the nearest neighbour",
        {key("scale", {count, 1, 1 << 10}, "", "Factor on height and width")}},
       [](At at) { return ops::upsample(at.graph, "", at.x(), at.integer("scale")); }},
      {{"relu", "nn.ReLU",
        {key("inplace", {boolean}, "false", "Write the output over the input, if nothing else needs that")}},
       [](At at) { return ops::activation(at.graph, "", at.x(), Function::relu, at.flag("inplace")); }},
      {{"leaky_relu", "nn.LeakyReLU", {key("negative_slope", {real, -100, 100}, "0.01", "The slope below 0")}},
       [](At at) { return ops::leaky_relu(at.graph, "", at.x(), at.real("negative_slope")); }},
      {{"gelu", "nn.GELU"}, build_activation<Function::gelu>},
      {{"gelu_tanh", "nn.GELU with the tanh approximation"}, build_activation<Function::gelu_tanh>},
      {{"silu", "nn.SiLU"}, build_activation<Function::silu>},
      {{"tanh", "nn.Tanh"}, build_activation<Function::tanh>},
      {{"sigmoid", "nn.Sigmoid"}, build_activation<Function::sigmoid>},
      {{"softmax", "nn.Softmax", {dim("-1")}},
       [](At at) { return ops::softmax(at.graph, "", at.x(), at.integer("dim")); }},
      {{.name = "layer_norm", .meaning = "nn.LayerNorm over the last axis", .uses_norm_epsilon = true},
       build_layer_norm},
      {{.name = "group_norm", .meaning = "nn.GroupNorm",
        .keys = {key("groups", width, "", "Groups of channels; must divide their number")}, .uses_norm_epsilon = true},
       build_group_norm},
      {{"dropout", "nn.Dropout", {key("rate", fraction, "0.5", "The share of elements that training zeroes")}},
       [](At at) { return ops::dropout(at.graph, "", at.x(), at.real("rate"), at.request.seed); }},
      {{"flatten", "nn.Flatten: one axis a sample"}, [](At at) { return ops::flatten(at.graph, "", at.x()); }},
      {{.name = "add", .meaning = "The sum of two inputs or more, of one shape", .joins = true},
       [](At at) { return ops::sum(at.graph, "", at.inputs); }},
      {{.name = "concat", .meaning = "torch.cat of two inputs or more", .keys = {dim("1")}, .joins = true},
       [](At at) { return ops::concat(at.graph, "", at.inputs, at.integer("dim")); }},
  };
  // clang-format on
}

const std::vector<LayerRow>& layer_rows() {
  static const std::vector<LayerRow> rows = make_rows();
  return rows;
}

}  // namespace

LayerKinds layer_kinds() {
  static const std::vector<LayerKind> kinds = [] {
    std::vector<LayerKind> all;
    std::ranges::transform(layer_rows(), std::back_inserter(all), &LayerRow::kind);
    return all;
  }();
  return kinds;
}

TensorId build_layer(const LayerBuilder& builder) {
  for (const LayerRow& row : layer_rows()) {
    if (row.kind.name == builder.layer.type) return row.build(builder);
  }
  fail("layer {} has the unknown type {}", builder.layer.name, builder.layer.type);
}

}  // namespace tessera
