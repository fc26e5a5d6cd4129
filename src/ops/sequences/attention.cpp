#include "../context/split_attention.hpp"

namespace tessera::ops {
namespace {

class Attention : public Op {
 public:
  Attention(Heads heads, const AttentionOptions& options)
      : heads_(heads),
        form_{.causal = options.causal, .window = options.window, .scale = static_cast<float>(options.scale)},
        packed_(options.positions != no_tensor) {}

 private:
  enum Input { qkv, positions };

  std::string_view type() const override { return "attention"; }
  std::string rule() const override {
    const std::string statistics = fmt::format("k*{}", heads_.group);
    return fmt::format("qkv[b,_,{}]{} -> y[b,_,k*{}] statistics[b,{}]", qkv_dimension(heads_),
                       packed_ ? " positions[b,_]" : "", heads_.group * heads_.width,
                       packed_ ? "_," + statistics : statistics + ",_");
  }
  // Two matmuls over the scores that count. Recomputing them in the backward pass is not the model's work.
  Cost cost(std::span<const TensorType> inputs) const override {
    const double matmuls =
        kernels::AttentionGeometry{attention_shape(inputs[qkv], heads_), form_}.matmuls(2).matmul_operations;
    return {matmuls, 2 * matmuls};
  }

  void forward(Emitter& at) const override {
    at.emit(kernels::Attention{.shape = attention_shape(at.input(qkv).type, heads_),
                               .qkv = at.input(qkv).ref,
                               .out = at.output(0).ref,
                               .statistics = at.output(1).ref,
                               .form = form(at)});
  }

  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(qkv)) return;
    at.emit(kernels::AttentionBackward{.shape = attention_shape(at.input(qkv).type, heads_),
                                       .qkv = at.input(qkv).ref,
                                       .out = at.output(0).ref,
                                       .statistics = at.output(1).ref,
                                       .dout = at.output_gradient(0).ref,
                                       .dqkv = at.input_gradient(qkv).ref,
                                       .form = form(at)});
  }

  kernels::AttentionForm form(const Emitter& at) const {
    kernels::AttentionForm own = form_;
    if (packed_) own.positions = at.input(positions).ref;
    return own;
  }

  Heads heads_;
  kernels::AttentionForm form_;
  bool packed_;
};

}  // namespace

TensorId attention(Graph& graph, const std::string& name, TensorId qkv, Heads heads, const AttentionOptions& options) {
  const bool packed = options.positions != no_tensor;
  if (!options.causal && (packed || options.window > 0)) fail("only causal attention has documents or a window");
  if (options.causal && graph.context_dimension(qkv) == 1) return split_attention(graph, name, qkv, heads, options);
  const kernels::AttentionShape shape = attention_shape(graph.type(qkv), heads);
  std::vector<TensorId> inputs = {qkv};
  if (packed) inputs.push_back(options.positions);
  const Shape statistics =
      packed ? Shape{shape.samples, shape.sequence, shape.heads} : Shape{shape.samples, shape.heads, shape.sequence};
  return graph.add_node(name, std::make_shared<Attention>(heads, options), inputs,
                        {graph.type(qkv).with_columns(shape.out_width()), {statistics, DType::f32}});
}

}  // namespace tessera::ops
