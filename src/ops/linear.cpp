#include "common.hpp"
#include "projection.hpp"

namespace tessera::ops {
namespace {

class Linear : public RuledOp {
 public:
  Linear(const std::string& rule, Projection projection) : RuledOp(rule), projection_(projection) {}

 private:
  std::string_view type() const override { return "linear"; }
  Cost cost(std::span<const TensorType> inputs) const override {
    return projection_.matmuls(inputs[0], inputs[1]).cost();
  }

  void forward(Emitter& at) const override { projection_.forward(at); }
  void input_gradient(Emitter& at) const override { projection_.input_gradient(at); }
  void weight_gradient(Emitter& at) const override { projection_.weight_gradient(at); }

  Projection projection_;
};

}  // namespace

TensorId linear(Graph& graph, const std::string& name, TensorId x, TensorId weight, WeightOrder order,
                const Segments& segments, FactorType factors) {
  const Projection::Draft node = Projection::draft(graph, name, x, weight, order, segments, factors);
  return graph.add_node(name, std::make_shared<Linear>(node.rule(), Projection(order, factors)), node.inputs,
                        node.outputs);
}

}  // namespace tessera::ops
