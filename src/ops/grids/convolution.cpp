#include <functional>

#include "../context/halo_convolution.hpp"
#include "windows.hpp"

namespace tessera::ops {
namespace {

bool is_pointwise(const Window& window) {
  return window.kernel == Shape{1} && window.stride == Shape{1} && window.padding == Shape{0};
}

// A transposed convolution is the input gradient of a plain one, whose image is then the output.
class Conv : public RuledOp {
 public:
  Conv(const std::string& rule, Window window, bool transposed, TensorType y, const HaloSizes& halos)
      : RuledOp(rule), window_(std::move(window)), transposed_(transposed), y_(std::move(y)), halos_(halos) {}

 private:
  enum Input { x, weight };

  std::string_view type() const override {
    constexpr std::array names{"conv1d",           "conv2d",           "conv3d",
                               "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"};
    return names.at(window_.kernel.size() - 1 + (transposed_ ? 3 : 0));
  }
  Cost cost(std::span<const TensorType> inputs) const override {
    const double operations = shape(transposed_ ? y_ : inputs[x], inputs[weight]).operations();
    return {operations, 2 * operations};
  }

  void forward(Emitter& at) const override { apply(at, transposed_, at.input(x).ref, at.output(0).ref); }
  void input_gradient(Emitter& at) const override {
    if (at.needs_gradient(x)) apply(at, !transposed_, at.output_gradient(0).ref, at.input_gradient(x).ref);
  }
  void weight_gradient(Emitter& at) const override {
    if (!at.needs_gradient(weight)) return;
    kernels::ConvolutionWeightGradient kernel{.shape = shape(at),
                                              .x = at.input(x).ref,
                                              .dy = at.output_gradient(0).ref,
                                              .dweight = at.input_gradient(weight).ref};
    if (transposed_) std::swap(kernel.x, kernel.dy);
    halos_.empty() ? at.emit(kernel) : with_halos(at).weight_gradient(kernel.x, kernel.dy, kernel.dweight);
  }

  void apply(Emitter& at, bool backwards, Ref in, Ref out) const {
    const Ref weights = at.input(weight).ref;
    if (!halos_.empty())
      return backwards ? with_halos(at).input_gradient(in, weights, out) : with_halos(at).forward(in, weights, out);
    if (backwards) return at.emit(kernels::ConvolutionInputGradient{shape(at), in, weights, out});
    at.emit(kernels::Convolution{shape(at), in, weights, out});
  }

  HaloConvolution with_halos(Emitter& at) const {
    const View in = at.input(x), out = at.output(0);
    return {at, shape(at), transposed_ ? out : in, transposed_ ? in : out, halos_};
  }

  kernels::WindowShape shape(const Emitter& at) const {
    return shape((transposed_ ? at.output(0) : at.input(x)).type, at.input(weight).type);
  }
  kernels::WindowShape shape(const TensorType& image, const TensorType& weights) const {
    kernels::WindowShape own = window_shape(image, weights.shape[0], window_);
    own.groups = own.channels / weights.shape[1];
    if (image.shape.size() > 2 + window_.kernel.size())
      own.axes = {{lines_along(image, 1).inner / image.columns()}, {image.columns()}};
    return own;
  }

  Window window_;
  bool transposed_;
  TensorType y_;
  HaloSizes halos_;
};

// The channels in a rule. Groups are split whole.
struct ChannelFactors {
  ChannelFactors(int64_t in, int64_t out, int64_t groups)
      : x(groups == 1 ? "i" : segmented('g', {in / groups})), y(groups == 1 ? "o" : segmented('g', {out / groups})) {}

  static std::string within_group(const std::string& factor) { return factor.front() == 'g' ? "_" : factor; }

  std::string x, y;
};

void require_weights(const Graph& graph, TensorId x, TensorId weight, Shape wanted, const Window& window) {
  wanted.insert(wanted.end(), window.kernel.begin(), window.kernel.end());
  if (graph.type(weight).shape == wanted) return;
  refuse_shape("has weights of shape {}, but {}, so they must be {}", describe(graph.type(weight).shape),
               describe_input(graph, x), describe(wanted));
}

// Leaves in `window` and `halos` what remains for the convolution. Halos can wrap around, but not reflect or repeat.
TensorId add_padding(Graph& graph, const std::string& name, TensorId x, PaddingMode mode, Window& window,
                     std::optional<HaloSizes>& halos) {
  Shape sides;
  for (size_t axis = 0; axis < window.padding.size(); ++axis)
    sides.insert(sides.begin(), 2, halos && halos->dimension == 2 + axis ? 0 : std::exchange(window.padding[axis], 0));
  x = pad(graph, step_name(name, "padded"), x, sides, mode);
  if (!halos) return x;
  halos->periodic = true;
  if (mode == PaddingMode::circular) return x;
  window.padding[halos->dimension - 2] = 0;
  return pad_each_part(graph, step_name(name, "parts"), x, std::exchange(*halos, {halos->dimension}), mode);
}

}  // namespace

TensorId convolution(Graph& graph, const std::string& name, TensorId x, TensorId weight, const Window& wanted,
                     PaddingMode mode) {
  Window window = wanted;
  const bool any_axes = is_pointwise(window) && graph.type(x).shape.size() > 3;
  if (!any_axes) require_window_fits(graph, x, window);
  TensorType y = any_axes ? graph.type(x) : window_result(graph.type(x), 1, window);
  std::optional<HaloSizes> halos =
      is_pointwise(window) ? std::nullopt : halos_of_window(graph, x, graph.type(x).shape, y.shape, window);
  if (mode != PaddingMode::zeros && std::ranges::max(window.padding) > 0)
    x = add_padding(graph, name, x, mode, window, halos);
  const Shape given = graph.type(weight).shape;
  const int64_t in = graph.type(x).shape[1], out = given.empty() ? 1 : given[0];
  const bool grouped = given.size() > 1 && in % given[1] == 0 && out % (in / given[1]) == 0;
  const int64_t groups = grouped ? in / given[1] : 1;
  require_weights(graph, x, weight, {out, in / groups}, window);

  y.shape[1] = out;
  const ChannelFactors channels(in, out, groups);
  const auto factors = [&](const TensorType& type, const std::string& own) {
    return (is_pointwise(window) ? Factors(graph, x) : window_factors(graph, x, type, halos)).with(1, own).text();
  };
  const std::string rule =
      fmt::format("x[{}] w[{},{}{}] -> y[{}]", factors(graph.type(x), channels.x), channels.y,
                  ChannelFactors::within_group(channels.x), whole_axes(window), factors(y, channels.y));
  return graph.add_node(name, std::make_shared<Conv>(rule, window, false, y, halos.value_or(HaloSizes{})), {x, weight},
                        {y});
}

TensorId transposed_convolution(Graph& graph, const std::string& name, TensorId x, TensorId weight,
                                const Window& window, const Shape& output_padding, int64_t groups) {
  require_window(graph, x, window);
  if (!std::ranges::equal(output_padding, window.stride, std::less())) {
    refuse_shape("has output_padding of {}, which must be below its stride of {}", describe(output_padding),
                 describe(window.stride));
  }
  TensorType y = graph.type(x);
  const int64_t in = y.shape[1], out = graph.type(weight).shape.at(1) * groups;
  require_weights(graph, x, weight, {in, out / groups}, window);
  y.shape[1] = out;
  for (size_t i = 0; i < output_padding.size(); ++i) {
    const kernels::WindowAxis axis = axis_of(window, i, y.shape[2 + i]);
    y.shape[2 + i] = (axis.size - 1) * axis.stride + axis.reach() + output_padding[i] - 2 * axis.padding;
    if (y.shape[2 + i] < 1)
      refuse_shape("has padding of {}, which leaves no output, as {}", describe(window.padding),
                   describe_input(graph, x));
  }
  const ChannelFactors channels(in, out, groups);
  const std::optional<HaloSizes> halos = halos_of_window(graph, x, y.shape, graph.type(x).shape, window);
  const std::string rule = fmt::format("x[{}] w[{},{}{}] -> y[{}]",
                                       window_factors(graph, x, graph.type(x), halos).with(1, channels.x).text(),
                                       channels.x, ChannelFactors::within_group(channels.y), whole_axes(window),
                                       window_factors(graph, x, y, halos).with(1, channels.y).text());
  return graph.add_node(name, std::make_shared<Conv>(rule, window, true, y, halos.value_or(HaloSizes{})), {x, weight},
                        {y});
}

}  // namespace tessera::ops
