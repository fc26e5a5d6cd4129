#include "common.hpp"

namespace tessera::ops {
namespace {

// The same numbers in the same order, in another shape or type.
class Reinterpret : public RuledOp {
 public:
  Reinterpret(const std::string& rule, std::string_view type) : RuledOp(rule), type_(type) {}

 private:
  std::string_view type() const override { return type_; }
  Cost cost(std::span<const TensorType> /*inputs*/) const override { return {}; }

  void forward(Emitter& at) const override { alias_or_convert(at, at.output(0), at.input(0)); }
  void input_gradient(Emitter& at) const override {
    if (at.needs_gradient(0)) alias_or_convert(at, at.input_gradient(0), at.output_gradient(0));
  }

  std::string_view type_;
};

}  // namespace

TensorId flatten(Graph& graph, const std::string& name, TensorId x) {
  const kernels::LineShape in = lines_along(graph.type(x), 1);
  const Factors factors = Factors(graph, x).whole_from(2);
  const std::string rule = fmt::format("x[{}] -> y[b,{}]", factors.text(), segmented(factors.letter(1), {in.inner}));
  return graph.add_node(name, std::make_shared<Reinterpret>(rule, "flatten"), {x},
                        {{{in.outer, in.length * in.inner}, in.type}});
}

TensorId cast(Graph& graph, const std::string& name, TensorId x, DType type) {
  return graph.add_node(name, std::make_shared<Reinterpret>(elementwise_rule(Factors(graph, x)), "cast"), {x},
                        {{graph.type(x).shape, type}});
}

}  // namespace tessera::ops
