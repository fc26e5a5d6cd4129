#include "../context/parts.hpp"
#include "../matmuls.hpp"

namespace tessera::ops {
namespace {

// The balance loss is defined on whole samples, so only context ranks split them, and add up their counts.
class Route : public RuledOp {
 public:
  Route(const std::string& rule, const Routing& routing) : RuledOp(rule), routing_(routing) {}

 private:
  enum Input { x, weight, real, step };
  enum Output { weights, probabilities, slopes, balance, loads };

  std::string_view type() const override { return "route"; }
  Cost cost(std::span<const TensorType> inputs) const override {
    return matmuls_of(inputs[x], inputs[weight], WeightOrder::out_in).cost();
  }

  static LinearMatmuls matmuls(const Emitter& at) {
    return matmuls_of(at.input(x).type, at.input(weight).type, WeightOrder::out_in);
  }

  void forward(Emitter& at) const override {
    const View y = at.output(weights);
    const int64_t samples = y.type.shape[0], experts = y.type.columns();
    kernels::Matmul product =
        matmuls(at).forward(at.input(x).ref, at.input(weight).ref, at.temporary("logits", y.type.bytes()));
    product.out_type = DType::f32;
    at.emit(product);
    at.emit(kernels::Route{y.type.rows(), experts, routing_.active, routing_.normalizes, product.c,
                           at.output(probabilities).ref, y.ref});
    if (!at.training()) return;
    const Ref terms = at.temporary("terms", at.output(slopes).type.bytes());
    // Recomputation repeats the slopes, but must not count the loads again.
    kernels::Balance of_slopes{samples, y.type.shape[1], experts, at.input(real).ref, at.output(probabilities).ref,
                               y.ref};
    kernels::Balance of_loads = of_slopes;
    if (const Split context = y.splits[1]; context.parts > 1) {
      kernels::Balance of_counts = of_slopes;
      of_counts.counts = at.temporary("counts", 2 * at.output(slopes).type.bytes());
      at.emit(of_counts);
      of_slopes.counts =
          at.collective(CollectiveKind::all_reduce, DType::f32, 2 * samples * experts, of_counts.counts, context);
    }
    of_slopes.slopes = at.output(slopes).ref;
    of_slopes.terms = terms;
    of_loads.loads = at.output(loads).ref;
    at.emit(of_slopes);
    at.emit(of_loads);
    at.emit(kernels::Sum{.count = samples * experts, .in = terms, .total = at.output(balance).ref});
  }

  void input_gradient(Emitter& at) const override {
    const LinearMatmuls sizes = matmuls(at);
    const Shape shape = at.output(weights).type.shape;
    const Ref dlogits = at.temporary("dlogits", sizes.tokens * sizes.out * size_of(sizes.type));
    at.emit(kernels::RouteBackward{.samples = shape[0],
                                   .sequence = shape[1],
                                   .experts = shape[2],
                                   .normalizes = routing_.normalizes,
                                   .factor = static_cast<float>(routing_.balance_weight),
                                   .type = sizes.type,
                                   .step = at.input(step).ref,
                                   .real = at.input(real).ref,
                                   .slopes = at.output(slopes).ref,
                                   .probabilities = at.output(probabilities).ref,
                                   .weights = at.output(weights).ref,
                                   .dweights = at.output_gradient(weights).ref,
                                   .dlogits = dlogits});
    if (at.needs_gradient(weight))
      at.emit(sizes.weight_gradient(at.input(x).ref, dlogits, at.input_gradient(weight).ref));
    if (at.needs_gradient(x)) at.emit(sizes.input_gradient(dlogits, at.input(weight).ref, at.input_gradient(x).ref));
  }

  Routing routing_;
};

}  // namespace

TensorId route(Graph& graph, const std::string& name, TensorId x, TensorId weight, const Routing& routing) {
  const Shape tokens = graph.type(x).shape;
  const int64_t count = graph.type(weight).shape[0];
  const TensorType rows{{tokens[0], tokens[1], count}, DType::f32};
  const std::string rule = fmt::format(
      "x[b,{0},_] w[_,_] real[b,{0}] step[_] -> weights[b,{0},_] probabilities[b,{0},_] slopes[b,_] balance[] loads[_]",
      positions_in_parts(graph, x));
  const TensorId weights = graph.add_node(
      name, std::make_shared<Route>(rule, routing), {x, weight, real_token_feed(graph, tokens[1]), graph.step},
      {rows, rows, {{tokens[0], count}, DType::f32}, sum_type, {{count}, DType::f64}});
  const std::vector<TensorId> outputs = graph.nodes.back().outputs;
  graph.add_result(balance_result, Result::Kind::sum, outputs[3]);
  graph.add_result(expert_loads_result, Result::Kind::sum, outputs[4]);
  return weights;
}

}  // namespace tessera::ops
