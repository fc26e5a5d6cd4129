#include "../common.hpp"

namespace tessera::ops {
namespace {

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

  static void apply(Emitter& at, const Formula& formula, Ref x, Ref dy, Ref out) {
    const TensorType type = at.input(0).type;
    at.emit(kernels::Pointwise{formula, type.elements(), type.dtype, x, dy, out});
  }

  Formula formula_;
};

}  // namespace

TensorId pointwise(Graph& graph, const std::string& name, TensorId x, const Formula& formula) {
  if (formula == Formula{Formula::Kind::power, 2}) return product(graph, name, std::array{x, x});
  return graph.add_node(name, std::make_shared<Pointwise>(elementwise_rule(Factors(graph, x)), formula), {x},
                        {graph.type(x)});
}

}  // namespace tessera::ops
