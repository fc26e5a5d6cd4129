// Layers that work along the one to three axes after the channels.
#include <cmath>

#include "rows.hpp"

namespace tessera {
namespace {

ops::Window window_of(At at, size_t axes) {
  return {at.for_axes("kernel", axes), at.for_axes("stride", axes), at.for_axes("padding", axes),
          at.has("dilation") ? at.for_axes("dilation", axes) : Shape(axes, 1)};
}

template <size_t axes, bool transposed>
TensorId build_convolution(At at) {
  const ops::Window window = window_of(at, axes);
  const int64_t in = at.x_shape()[1], out = at.integer("channels"), groups = at.integer("groups");
  if (in % groups != 0 || out % groups != 0)
    refuse_layer("has groups = {}, which must divide its {} input and {} output channels", groups, in, out);
  Shape shape = transposed ? Shape{in, out / groups} : Shape{out, in / groups};
  shape.insert(shape.end(), window.kernel.begin(), window.kernel.end());
  const int64_t fan_in = element_count(shape) / shape[0];
  const TensorId weight = at.uniform("weight", shape, fan_in);
  const TensorId y = transposed
                         ? ops::transposed_convolution(at.graph, "", at.x(), weight, window,
                                                       at.for_axes("output_padding", axes), groups)
                         : ops::convolution(at.graph, "", at.x(), weight, window,
                                            at.choice<ops::PaddingMode>(layer_key::padding_modes(), "padding_mode"));
  return at.flag("bias") ? ops::channel_bias(at.graph, "biased", y, at.uniform("bias", {out}, fan_in)) : y;
}

// It starts as in neuraloperator, where the two parts of a weight share its variance.
TensorId build_spectral_convolution(At at) {
  ops::FourierModes modes{at.for_axes("modes", at.grid_axes()),
                          at.has("lowest_modes") ? at.list("lowest_modes") : Shape(), at.flag("odd_shift")};
  modes.counts.back() = modes.counts.back() / 2 + 1;
  const int64_t in = at.x_shape()[1], out = at.integer("channels");
  const double deviation = std::sqrt(2 / static_cast<double>(in + out));
  Piece weights{.shape = modes.counts,
                .deviation = deviation / std::sqrt(2),
                .form = at.flag("complex") ? Piece::Form::complex : Piece::Form::real};
  weights.shape.insert(weights.shape.begin(), {in, out});
  weights.shape.push_back(2);
  const TensorId weight = at.parameter("weight", {{in, out, element_count(modes.counts), 2}, DType::f32}, weights);
  const TensorId y = ops::spectral_convolution(at.graph, "", at.x(), weight, modes);
  if (!at.flag("bias")) return y;
  Piece bias{.shape = Shape(1 + modes.counts.size(), 1), .deviation = deviation};
  bias.shape.front() = out;
  return ops::channel_bias(at.graph, "biased", y, at.parameter("bias", {{out}, at.request.compute}, bias));
}

// In the order of ops::Interpolation::Mode.
ValueType interpolation_modes() {
  return {.kind = ValueKind::keyword, .keywords = {"nearest", "nearest_exact", "linear"}};
}

TensorId build_upsample(At at) {
  if (at.has("scale") == at.has("size")) refuse_layer("needs either scale or size");
  ops::Interpolation how{.mode = at.choice<ops::Interpolation::Mode>(interpolation_modes(), "mode"),
                         .align_corners = at.flag("align_corners")};
  if (how.align_corners && how.mode != ops::Interpolation::Mode::linear)
    refuse_layer("has align_corners, which needs mode = linear");
  if (at.has("scale")) how.scales = at.for_axes<double>("scale", at.grid_axes());
  if (at.has("size")) how.sizes = at.for_axes("size", at.grid_axes());
  return ops::upsample(at.graph, "", at.x(), how);
}

TensorId build_coordinates(At at) {
  Shape shape = at.graph.row_type(at.x()).shape;
  const int64_t axes = std::ssize(shape) - 1, dim = at.has("dim") ? at.integer("dim") : 2;
  const int64_t first = dim < 0 ? dim + axes + 1 : dim - 1;
  if (first < 1 || first > axes) {
    refuse_layer("needs an axis after the channels{}, but {} gives samples of shape {}",
                 at.has("dim") ? fmt::format(" for dim = {}", dim) : "", at.layer.inputs.front(), describe(shape));
  }
  shape.front() = at.has("dim") ? 1 : axes;
  const int64_t points = element_count(shape) / shape.front(), spared = at.flag("endpoint") ? 1 : 0;
  const auto value = [=, low = at.real("low"), high = at.real("high")](int64_t index) {
    const int64_t axis = first + index / points;
    for (int64_t inner = axes; inner > axis; --inner) index /= shape[inner];
    const auto steps = static_cast<double>(std::max<int64_t>(shape[axis] - spared, 1));
    return low + (high - low) * static_cast<double>(index % shape[axis]) / steps;
  };
  return ops::for_each_sample(at.graph, "", ops::table(at.graph, "grid", {shape, at.request.compute}, value));
}

}  // namespace

LayerRows grid_rows() {
  using namespace layer_key;
  using enum ValueKind;
  const ValueType extent{per_axis, 1, 1 << 14}, margin{per_axis, 0, 1 << 14};
  const Key channels = key("channels", width(), "", "Channels of the output");
  const Key kernel = key("kernel", extent, "", "Size of the window");
  const auto stride = [&](const char* fallback) { return key("stride", extent, fallback, "Distance between windows"); };
  const Key padding = key("padding", margin, "0", "Pixels added on each side of the input");
  const Key dilation = key("dilation", extent, "1", "Distance between the pixels of a window");
  const Key groups = key("groups", width(), "1", "Groups of channels; must divide their number");
  const Key ceil_mode = flag("ceil_mode", "false", "The last window may reach past the padding");
  const auto sized = [](const char* fallback) {
    return key("size", {per_axis, 1, 1 << 24}, fallback, "Size of the output");
  };
  const auto plain = with_weights({channels, kernel, stride("1"), padding, dilation, groups, padding_mode(), bias()});
  const auto transposed = with_weights({channels, kernel, stride("1"), padding,
                                        key("output_padding", margin, "0", "Pixels added at the end of the output"),
                                        dilation, groups, bias()});
  // clang-format off
  return {
      {{"conv1d", "nn.Conv1d. With a kernel of 1 it takes any number of axes", plain}, build_convolution<1, false>},
      {{"conv2d", "nn.Conv2d", plain}, build_convolution<2, false>},
      {{"conv3d", "nn.Conv3d", plain}, build_convolution<3, false>},
      {{"conv_transpose1d", "nn.ConvTranspose1d", transposed}, build_convolution<1, true>},
      {{"conv_transpose2d", "nn.ConvTranspose2d", transposed}, build_convolution<2, true>},
      {{"conv_transpose3d", "nn.ConvTranspose3d", transposed}, build_convolution<3, true>},
      {{"spectral_conv", "neuraloperator's SpectralConv, with dense weights",
        with_weights({channels, key("modes", extent, "", "Fourier modes that are kept, counting both signs"),
                      key("lowest_modes", {integers, -(1 << 24), 1 << 24}, "auto",
                          "The first frequency on each axis but the last. auto centres them"),
                      flag("odd_shift", "false",
                           "As in neuraloperator 2.0, lower the result's frequencies by one on each odd axis but the last"),
                      flag("complex", "true", "Export the weight as complex numbers, and not as pairs"), bias()})},
       build_spectral_convolution},
      {{"max_pool", "nn.MaxPool1d, 2d or 3d", {kernel, stride("kernel"), padding, dilation, ceil_mode}},
       [](At at) { return ops::max_pool(at.graph, "", at.x(), window_of(at, at.grid_axes()), at.flag("ceil_mode")); }},
      {{"avg_pool", "nn.AvgPool1d, 2d or 3d",
        {kernel, stride("kernel"), padding, ceil_mode, flag("count_include_pad", "true", "Padding counts in the mean")}},
       [](At at) {
         return ops::avg_pool(at.graph, "", at.x(), window_of(at, at.grid_axes()), at.flag("ceil_mode"),
                              at.flag("count_include_pad"));
       }},
      {{"adaptive_max_pool", "nn.AdaptiveMaxPool1d, 2d or 3d", {sized("")}},
       [](At at) { return ops::adaptive_max_pool(at.graph, "", at.x(), at.for_axes("size", at.grid_axes())); }},
      {{"adaptive_avg_pool", "nn.AdaptiveAvgPool1d, 2d or 3d", {sized("")}},
       [](At at) { return ops::adaptive_avg_pool(at.graph, "", at.x(), at.for_axes("size", at.grid_axes())); }},
      {{"upsample", "nn.Upsample, by a scale or to a size",
        {key("scale", {reals, 1.0 / 1024, 1024}, "none", "Factor on each axis, or one for all"), sized("none"),
         key("mode", interpolation_modes(), "nearest", "linear is also bilinear and trilinear"),
         flag("align_corners", "false", "The corner pixels of input and output coincide")}},
       build_upsample},
      {{"coordinates", "The coordinates of its input's grid, a channel for each axis, or for dim alone",
        {dim("auto"), key("low", any_real(), "0", "The first coordinate"),
         key("high", any_real(), "1", "Where the coordinates end"),
         flag("endpoint", "false", "The last coordinate is high itself")}},
       build_coordinates},
  };
  // clang-format on
}

}  // namespace tessera
