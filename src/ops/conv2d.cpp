#include "common.hpp"
#include "shape_checks.hpp"
#include "windows.hpp"

namespace tessera::ops {
namespace {

class Conv2d : public Op {
 public:
  explicit Conv2d(const Window& window) : window_(window) {}

 private:
  enum Input { x, weight };

  std::string_view type() const override { return "conv2d"; }
  std::string rule() const override { return "x[b,i,_,_] w[o,i,_,_] -> y[b,o,_,_]"; }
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

TensorId conv2d(Graph& graph, const std::string& name, TensorId x, TensorId weight, const Window& window) {
  require_window_fits(graph, x, window);
  const TensorType y = result_of(window_shape(graph.type(x), graph.type(weight).shape.at(0), window));
  return graph.add_node(name, std::make_shared<Conv2d>(window), {x, weight}, {y});
}

}  // namespace tessera::ops
