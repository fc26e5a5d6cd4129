#include "common.hpp"

namespace tessera::ops {
namespace {

class LeakyRelu : public RuledOp {
 public:
  LeakyRelu(const std::string& rule, double slope) : RuledOp(rule), slope_(static_cast<float>(slope)) {}

 private:
  std::string_view type() const override { return "leaky_relu"; }
  Cost cost(std::span<const TensorType> inputs) const override { return per_element(inputs[0], 1, 1); }

  void forward(Emitter& at) const override { scale(at, at.input(0).ref, at.output(0).ref); }
  void input_gradient(Emitter& at) const override {
    if (at.needs_gradient(0)) scale(at, at.output_gradient(0).ref, at.input_gradient(0).ref);
  }

  void scale(Emitter& at, Ref in, Ref out) const {
    const View x = at.input(0);
    at.emit(kernels::LeakyRelu{
        .count = x.type.elements(), .type = x.type.dtype, .slope = slope_, .x = x.ref, .in = in, .out = out});
  }

  float slope_;
};

}  // namespace

TensorId leaky_relu(Graph& graph, const std::string& name, TensorId x, double negative_slope) {
  const std::string rule = elementwise_rule(Factors(graph, x));
  return graph.add_node(name, std::make_shared<LeakyRelu>(rule, negative_slope), {x}, {graph.type(x)});
}

}  // namespace tessera::ops
