#include "common.hpp"

namespace tessera::ops {
namespace {

class SwiGlu : public Op {
 public:
  explicit SwiGlu(ActivationFunction function) : function_(function) {}

 private:
  std::string_view type() const override { return "swiglu"; }
  std::string rule() const override { return "x[b,s,f*1+1] -> y[b,s,f]"; }
  Cost cost(std::span<const TensorType> inputs) const override { return per_element(inputs[0], 2.5, 5); }

  void forward(Emitter& at) const override {
    const View y = at.output(0);
    at.emit(kernels::SwiGlu{.rows = y.type.rows(),
                            .width = y.type.columns(),
                            .type = y.type.dtype,
                            .x = at.input(0).ref,
                            .y = y.ref,
                            .function = function_});
  }

  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(0)) return;
    const View dy = at.output_gradient(0);
    at.emit(kernels::SwiGluBackward{.rows = dy.type.rows(),
                                    .width = dy.type.columns(),
                                    .type = dy.type.dtype,
                                    .x = at.input(0).ref,
                                    .dy = dy.ref,
                                    .dx = at.input_gradient(0).ref,
                                    .function = function_});
  }

  ActivationFunction function_;
};

}  // namespace

TensorId swiglu(Graph& graph, const std::string& name, TensorId x, ActivationFunction function) {
  const TensorType both = graph.type(x);
  return graph.add_node(name, std::make_shared<SwiGlu>(function), {x}, {both.with_columns(both.columns() / 2)});
}

}  // namespace tessera::ops
