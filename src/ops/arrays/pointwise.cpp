#include "../common.hpp"

namespace tessera::ops {
namespace {

// On a sample of padding it could give an infinity, which times that sample's gradient of 0 would be NaN.
bool has_poles(const Formula& formula) {
  using enum Formula::Kind;
  return formula.kind == log || formula.kind == power || formula.kind == exp;
}

class Pointwise : public RuledOp {
 public:
  Pointwise(const std::string& rule, const Formula& formula) : RuledOp(rule), formula_(formula) {}

 private:
  std::string_view type() const override { return formula_.name(); }
  Cost cost(std::span<const TensorType> inputs) const override { return per_element(inputs[0], 2, 2); }

  void forward(Emitter& at) const override { apply(at, formula_, at.input(0).ref, {}, at.output(0).ref); }

  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(0)) return;
    const Ref dy = at.output_gradient(0).ref, dx = at.input_gradient(0).ref;
    // A straight line's slope needs no saved input.
    if (formula_.kind == Formula::Kind::affine) return apply(at, {formula_.kind, formula_.p}, dy, {}, dx);
    apply(at, formula_, at.input(0).ref, dy, dx);
  }

  void apply(Emitter& at, const Formula& formula, Ref x, Ref dy, Ref out) const {
    const TensorType type = at.input(0).type;
    const bool masked = has_poles(formula_);
    at.emit(kernels::Pointwise{formula, type.elements(), type.dtype, x, dy, out, masked ? at.input(1).ref : Ref{},
                               masked ? type.shape[0] : 0});
  }

  Formula formula_;
};

}  // namespace

TensorId pointwise(Graph& graph, const std::string& name, TensorId x, const Formula& formula) {
  if (formula == Formula{Formula::Kind::power, 2}) return product(graph, name, std::array{x, x});
  std::vector<TensorId> inputs = {x};
  if (has_poles(formula)) inputs.push_back(graph.add_feed(sample_group_feed, {{}, DType::i32}));
  const std::string rule =
      fmt::format("x[{0}]{1} -> y[{0}]", Factors(graph, x).text(), has_poles(formula) ? " groups[b]" : "");
  return graph.add_node(name, std::make_shared<Pointwise>(rule, formula), inputs, {graph.type(x)});
}

}  // namespace tessera::ops
