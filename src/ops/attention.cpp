#include "common.hpp"

namespace tessera::ops {
namespace {

class Attention : public Op {
 public:
  explicit Attention(Heads heads) : heads_(heads) {}

 private:
  std::string_view type() const override { return "attention"; }
  std::string rule() const override {
    return fmt::format("qkv[b,_,{}] -> y[b,_,k*{}] statistics[b,k*{},_]", qkv_dimension(heads_),
                       heads_.group * heads_.width, heads_.group);
  }
  // Two matmuls over the causal half of the scores. Recomputing them in the backward pass is not the model's work.
  Cost cost(std::span<const TensorType> inputs) const override {
    const kernels::AttentionShape shape = attention_shape(inputs[0], heads_);
    const double matmuls =
        2 * static_cast<double>(shape.tokens()) * static_cast<double>(shape.out_width() * (shape.sequence + 1));
    return {matmuls, 2 * matmuls};
  }

  void forward(Emitter& at) const override {
    const View qkv = at.input(0);
    at.emit(kernels::Attention{.shape = attention_shape(qkv.type, heads_),
                               .qkv = qkv.ref,
                               .out = at.output(0).ref,
                               .statistics = at.output(1).ref});
  }

  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(0)) return;
    const View qkv = at.input(0);
    at.emit(kernels::AttentionBackward{.shape = attention_shape(qkv.type, heads_),
                                       .qkv = qkv.ref,
                                       .out = at.output(0).ref,
                                       .statistics = at.output(1).ref,
                                       .dout = at.output_gradient(0).ref,
                                       .dqkv = at.input_gradient(0).ref});
  }

  Heads heads_;
};

}  // namespace

TensorId attention(Graph& graph, const std::string& name, TensorId qkv, Heads heads) {
  const TensorType packed = graph.type(qkv);
  const kernels::AttentionShape shape = attention_shape(packed, heads);
  return graph.add_node(
      name, std::make_shared<Attention>(heads), {qkv},
      {packed.with_columns(shape.out_width()), {{shape.samples, shape.heads, shape.sequence}, DType::f32}});
}

}  // namespace tessera::ops
