#include "common.hpp"
#include "shape_checks.hpp"
#include "windows.hpp"

namespace tessera::ops {
namespace {

class Conv : public Op {
 public:
  explicit Conv(Window window) : window_(std::move(window)) {}

 private:
  enum Input { x, weight };

  std::string_view type() const override { return std::array{"conv1d", "conv2d", "conv3d"}[window_.kernel.size() - 1]; }
  std::string rule() const override { return fmt::format("x[b,i{0}] w[o,i{0}] -> y[b,o{0}]", whole_axes(window_)); }
  Cost cost(std::span<const TensorType> inputs) const override {
    const double operations = window_shape(inputs[x], inputs[weight].shape[0], window_).operations();
    return {operations, 2 * operations};
  }

  void forward(Emitter& at) const override {
    at.emit(kernels::Convolution{
        .shape = shape(at), .x = at.input(x).ref, .weight = at.input(weight).ref, .y = at.output(0).ref});
  }
  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(x)) return;
    at.emit(kernels::ConvolutionInputGradient{.shape = shape(at),
                                              .dy = at.output_gradient(0).ref,
                                              .weight = at.input(weight).ref,
                                              .dx = at.input_gradient(x).ref});
  }
  void weight_gradient(Emitter& at) const override {
    if (!at.needs_gradient(weight)) return;
    at.emit(kernels::ConvolutionWeightGradient{.shape = shape(at),
                                               .x = at.input(x).ref,
                                               .dy = at.output_gradient(0).ref,
                                               .dweight = at.input_gradient(weight).ref});
  }

  kernels::WindowShape shape(const Emitter& at) const {
    return window_shape(at.input(x).type, at.input(weight).type.shape[0], window_);
  }

  Window window_;
};

}  // namespace

TensorId convolution(Graph& graph, const std::string& name, TensorId x, TensorId weight, const Window& window) {
  require_window_fits(graph, x, window);
  const Shape given = graph.type(weight).shape;
  Shape wanted{given.empty() ? 1 : given[0], graph.type(x).shape[1]};
  wanted.insert(wanted.end(), window.kernel.begin(), window.kernel.end());
  if (given != wanted) {
    refuse_shape("has weights of shape {}, but {}, so they must be {}", describe(given), describe_input(graph, x),
                 describe(wanted));
  }
  const TensorType y = window_result(graph.type(x), wanted[0], window);
  return graph.add_node(name, std::make_shared<Conv>(window), {x, weight}, {y});
}

}  // namespace tessera::ops
