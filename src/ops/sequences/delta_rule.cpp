#include "../common.hpp"

namespace tessera::ops {
namespace {

kernels::DeltaShape delta_shape(const TensorType& qkv, DeltaHeads heads) {
  const int64_t key_heads = qkv.columns() / (2 * heads.key_width + heads.group * heads.value_width);
  return {qkv.shape[0], qkv.shape[1], key_heads, heads.group, heads.key_width, heads.value_width, qkv.dtype};
}

class DeltaRule : public Op {
 public:
  DeltaRule(DeltaHeads heads, bool packed) : heads_(heads), packed_(packed) {}

 private:
  enum Input { qkv, gates, log_rate, step_bias, positions };

  std::string_view type() const override { return "delta_rule"; }
  std::string rule() const override {
    const int64_t values = heads_.group * heads_.value_width;
    return fmt::format("qkv[b,_,{0}] gates[b,_,{1}] log_rate[{2}] step_bias[{2}]{3} -> y[b,_,{4}] states[b,_,{2},_]",
                       segmented('k', {heads_.key_width, heads_.key_width, values}),
                       segmented('k', {heads_.group, heads_.group}), segmented('k', {heads_.group}),
                       packed_ ? " positions[b,_]" : "", segmented('k', {values}));
  }
  char context_factor() const override { return 'k'; }
  // The recurrence's three products with the state. What the chunks add to that is not the model's work.
  Cost cost(std::span<const TensorType> inputs) const override {
    const double products = delta_shape(inputs[qkv], heads_).products(3, 0, 0).matmul_operations;
    return {products, 2 * products};
  }

  void forward(Emitter& at) const override {
    at.emit(kernels::DeltaRule{
        .in = inputs(at), .out = at.output(0).ref, .states = at.training() ? at.output(1).ref : Ref{}});
  }

  // The kernel gives all gradients together, so those that nobody needs go to temporaries.
  void input_gradient(Emitter& at) const override {
    if (std::ranges::none_of(std::array{qkv, gates, log_rate, step_bias},
                             [&](Input input) { return at.needs_gradient(input); }))
      return;
    const kernels::DeltaInputs in = inputs(at);
    const auto gradient = [&](Input input, const char* name) {
      return at.needs_gradient(input) ? at.input_gradient(input).ref : at.temporary(name, at.input(input).type.bytes());
    };
    const kernels::LineShape terms{in.shape.tokens(), in.shape.heads(), 1, DType::f32};
    const kernels::DeltaRuleBackward kernel{.in = in,
                                            .states = at.output(1).ref,
                                            .dout = at.output_gradient(0).ref,
                                            .dqkv = gradient(qkv, "dqkv"),
                                            .dgates = gradient(gates, "dgates"),
                                            .rate_terms = at.temporary("rate_terms", terms.bytes()),
                                            .bias_terms = at.temporary("bias_terms", terms.bytes())};
    at.emit(kernel);
    for (const auto& [parameter, own] : {std::pair(log_rate, kernel.rate_terms), {step_bias, kernel.bias_terms}}) {
      if (at.needs_gradient(parameter))
        at.emit(kernels::ChannelSum{.shape = terms, .in = own, .sums = at.input_gradient(parameter).ref});
    }
  }

  kernels::DeltaInputs inputs(const Emitter& at) const {
    return {.shape = delta_shape(at.input(qkv).type, heads_),
            .qkv = at.input(qkv).ref,
            .gates = at.input(gates).ref,
            .log_rate = at.input(log_rate).ref,
            .step_bias = at.input(step_bias).ref,
            .positions = packed_ ? at.input(positions).ref : Ref{}};
  }

  DeltaHeads heads_;
  bool packed_;
};

}  // namespace

TensorId delta_rule(Graph& graph, const std::string& name, TensorId qkv, TensorId gates, TensorId log_rate,
                    TensorId step_bias, DeltaHeads heads, TensorId positions) {
  const kernels::DeltaShape shape = delta_shape(graph.type(qkv), heads);
  std::vector<TensorId> inputs = {qkv, gates, log_rate, step_bias};
  if (positions != no_tensor) inputs.push_back(positions);
  return graph.add_node(name, std::make_shared<DeltaRule>(heads, positions != no_tensor), inputs,
                        {{{shape.samples, shape.sequence, shape.out_width()}, DType::f32},
                         {{shape.samples, shape.chunks(), shape.heads(), shape.state_size()}, DType::f32}});
}

}  // namespace tessera::ops
