#include "common.hpp"

namespace tessera::ops {
namespace {

class Add : public RuledOp {
 public:
  using RuledOp::RuledOp;

 private:
  std::string_view type() const override { return "add"; }
  Cost cost(std::span<const TensorType> inputs) const override { return per_element(inputs[0], 1, 0); }

  void forward(Emitter& at) const override {
    const View x = at.input(0);
    const View branch = at.input(1);
    at.emit(kernels::Add{.count = x.type.elements(),
                         .type = x.type.dtype,
                         .b_type = branch.type.dtype,
                         .a = x.ref,
                         .b = branch.ref,
                         .out = at.output(0).ref});
  }

  void input_gradient(Emitter& at) const override {
    for (const int input : {0, 1}) {
      if (at.needs_gradient(input)) alias_or_convert(at, at.input_gradient(input), at.output_gradient(0));
    }
  }
};

}  // namespace

TensorId add(Graph& graph, const std::string& name, TensorId x, TensorId branch) {
  const std::string rule = fmt::format("+x[{0}] +branch[{0}] -> y[{0}]", Factors(graph, x).text());
  return graph.add_node(name, std::make_shared<Add>(rule), {x, branch}, {graph.type(x)});
}

}  // namespace tessera::ops
