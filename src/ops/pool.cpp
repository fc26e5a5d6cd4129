#include "common.hpp"
#include "shape_checks.hpp"
#include "windows.hpp"

namespace tessera::ops {
namespace {

class Pool2d : public Op {
 public:
  Pool2d(const Window& window, bool maximum) : window_(window), maximum_(maximum) {}

 private:
  std::string_view type() const override { return maximum_ ? "max_pool" : "avg_pool"; }
  std::string rule() const override { return "x[b,c,_,_] -> y[b,c,_,_]"; }
  Cost cost(std::span<const TensorType> inputs) const override {
    const auto taps = static_cast<double>(shape(inputs[0]).taps());
    return per_element(result_of(shape(inputs[0])), taps, taps);
  }

  void forward(Emitter& at) const override {
    const View x = at.input(0);
    at.emit(kernels::Pooling{.shape = shape(x.type), .maximum = maximum_, .x = x.ref, .y = at.output(0).ref});
  }

  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(0)) return;
    const View x = at.input(0);
    at.emit(kernels::PoolingBackward{.shape = shape(x.type),
                                     .maximum = maximum_,
                                     .x = maximum_ ? x.ref : Ref{},
                                     .y = maximum_ ? at.output(0).ref : Ref{},
                                     .dy = at.output_gradient(0).ref,
                                     .dx = at.input_gradient(0).ref});
  }

  kernels::WindowShape shape(const TensorType& x) const { return window_shape(x, x.shape[1], window_); }

  Window window_;
  bool maximum_;
};

TensorId pool(Graph& graph, const std::string& name, TensorId x, const Window& window, bool maximum) {
  require_window_fits(graph, x, window);
  const TensorType in = graph.type(x);
  return graph.add_node(name, std::make_shared<Pool2d>(window, maximum), {x},
                        {result_of(window_shape(in, in.shape.at(1), window))});
}

}  // namespace

TensorId max_pool(Graph& graph, const std::string& name, TensorId x, const Window& window) {
  return pool(graph, name, x, window, true);
}

TensorId avg_pool(Graph& graph, const std::string& name, TensorId x, const Window& window) {
  return pool(graph, name, x, window, false);
}

}  // namespace tessera::ops
