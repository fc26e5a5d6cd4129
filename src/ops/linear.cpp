#include "common.hpp"
#include "matmuls.hpp"

namespace tessera::ops {
namespace {

class Linear : public RuledOp {
 public:
  Linear(const std::string& rule, WeightOrder order) : RuledOp(rule), order_(order) {}

 private:
  std::string_view type() const override { return "linear"; }
  Cost cost(std::span<const TensorType> inputs) const override {
    return matmuls_of(inputs[0], inputs[1], order_).cost();
  }

  void forward(Emitter& at) const override {
    at.emit(matmuls(at).forward(at.input(0).ref, at.input(1).ref, at.output(0).ref));
  }
  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(0)) return;
    at.emit(matmuls(at).input_gradient(at.output_gradient(0).ref, at.input(1).ref, at.input_gradient(0).ref));
  }
  void weight_gradient(Emitter& at) const override {
    if (!at.needs_gradient(1)) return;
    at.emit(matmuls(at).weight_gradient(at.input(0).ref, at.output_gradient(0).ref, at.input_gradient(1).ref));
  }

  LinearMatmuls matmuls(const Emitter& at) const { return matmuls_of(at.input(0).type, at.input(1).type, order_); }

  WeightOrder order_;
};

}  // namespace

TensorId linear(Graph& graph, const std::string& name, TensorId x, TensorId weight, WeightOrder order,
                const Segments& segments) {
  const int64_t out = matmuls_of(graph.type(x), graph.type(weight), order).out;
  const Factors factors(graph, x);
  const std::string features = segmented('o', segments);
  const std::string rule =
      fmt::format("+x[{}] w[{}] -> y[{}]", factors.with_last("i").text(),
                  order == WeightOrder::out_in ? features + ",i" : "i," + features, factors.with_last(features).text());
  return graph.add_node(name, std::make_shared<Linear>(rule, order), {x, weight}, {graph.type(x).with_columns(out)});
}

}  // namespace tessera::ops
