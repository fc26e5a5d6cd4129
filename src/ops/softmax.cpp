#include "common.hpp"
#include "shape_checks.hpp"

namespace tessera::ops {
namespace {

class Softmax : public RuledOp {
 public:
  Softmax(const std::string& rule, int dimension) : RuledOp(rule), dimension_(dimension) {}

 private:
  std::string_view type() const override { return "softmax"; }
  // By ColossalAI's convention, like the accounting. Its time comes from its kernels.
  Cost cost(std::span<const TensorType> inputs) const override { return per_element(inputs[0], 1, 1); }
  Accounting accounting() const override { return {.backward_temporary = true}; }

  void forward(Emitter& at) const override {
    const View x = at.input(0);
    at.emit(kernels::Softmax{.shape = lines_along(x.type, dimension_), .x = x.ref, .y = at.output(0).ref});
  }

  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(0)) return;
    const View y = at.output(0);
    at.emit(kernels::SoftmaxBackward{.shape = lines_along(y.type, dimension_),
                                     .y = y.ref,
                                     .dy = at.output_gradient(0).ref,
                                     .dx = at.input_gradient(0).ref});
  }

  int dimension_;
};

}  // namespace

TensorId softmax(Graph& graph, const std::string& name, TensorId x, int64_t dim) {
  const int dimension = checked_dimension(graph, x, dim);
  const std::string rule = elementwise_rule(Factors(graph, x).with(dimension, "_"));
  return graph.add_node(name, std::make_shared<Softmax>(rule, dimension), {x}, {graph.type(x)});
}

}  // namespace tessera::ops
