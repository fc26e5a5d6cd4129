#include "../common.hpp"

namespace tessera::ops {
namespace {

class CausalConvolution : public RuledOp {
 public:
  CausalConvolution(const std::string& rule, ActivationFunction function, bool packed)
      : RuledOp(rule), function_(function), packed_(packed) {}

 private:
  enum Input { x, weight, positions };

  std::string_view type() const override { return "causal_convolution"; }
  char context_factor() const override { return 'c'; }
  Cost cost(std::span<const TensorType> inputs) const override {
    const auto taps = static_cast<double>(inputs[weight].columns());
    return per_element(inputs[x], 2 * taps, 4 * taps);
  }

  void forward(Emitter& at) const override {
    const View in = at.input(x);
    at.emit(kernels::CausalConvolution{window(at), function_, in.type.dtype, in.ref, at.input(weight).ref,
                                       at.output(0).ref});
  }

  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(x) && !at.needs_gradient(weight)) return;
    const View in = at.input(x);
    at.emit(kernels::CausalConvolutionBackward{.window = window(at),
                                               .function = function_,
                                               .type = in.type.dtype,
                                               .x = in.ref,
                                               .weight = at.input(weight).ref,
                                               .dy = at.output_gradient(0).ref,
                                               .dx = gradient_if_needed(at, x),
                                               .dweight = gradient_if_needed(at, weight)});
  }

  kernels::CausalWindow window(const Emitter& at) const {
    const Shape shape = at.input(x).type.shape;
    return {shape[0], shape[1], shape[2], at.input(weight).type.columns(), packed_ ? at.input(positions).ref : Ref{}};
  }

  ActivationFunction function_;
  bool packed_;
};

}  // namespace

TensorId causal_convolution(Graph& graph, const std::string& name, TensorId x, TensorId weight,
                            const Segments& segments, ActivationFunction function, TensorId positions) {
  const bool packed = positions != no_tensor;
  std::vector<TensorId> inputs = {x, weight};
  if (packed) inputs.push_back(positions);
  const std::string rule =
      fmt::format("x[b,_,{0}] w[{0},_,_]{1} -> y[b,_,{0}]", segmented('c', segments), packed ? " positions[b,_]" : "");
  return graph.add_node(name, std::make_shared<CausalConvolution>(rule, function, packed), inputs, {graph.type(x)});
}

}  // namespace tessera::ops
