#include "common.hpp"
#include "shape_checks.hpp"
#include "windows.hpp"

namespace tessera::ops {
namespace {

class WindowPool : public Op {
 public:
  WindowPool(Window window, bool maximum) : window_(std::move(window)), maximum_(maximum) {}

 private:
  std::string_view type() const override { return maximum_ ? "max_pool" : "avg_pool"; }
  std::string rule() const override { return fmt::format("x[b,c{0}] -> y[b,c{0}]", whole_axes(window_)); }
  Cost cost(std::span<const TensorType> inputs) const override {
    const auto taps = static_cast<double>(shape(inputs[0]).taps());
    return per_element(window_result(inputs[0], inputs[0].shape[1], window_), taps, taps);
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
  // Otherwise a window could hold nothing but padding.
  if (!std::ranges::equal(window.padding, window.kernel,
                          [](int64_t padding, int64_t kernel) { return 2 * padding <= kernel; }))
    refuse_shape("has padding of {}, which is more than half of its kernel of {}", describe(window.padding),
                 describe(window.kernel));
  const TensorType in = graph.type(x);
  return graph.add_node(name, std::make_shared<WindowPool>(window, maximum), {x},
                        {window_result(in, in.shape[1], window)});
}

}  // namespace

TensorId max_pool(Graph& graph, const std::string& name, TensorId x, const Window& window) {
  return pool(graph, name, x, window, true);
}

TensorId avg_pool(Graph& graph, const std::string& name, TensorId x, const Window& window) {
  return pool(graph, name, x, window, false);
}

}  // namespace tessera::ops
