#include "../common.hpp"

namespace tessera::ops {
namespace {

class QkNorm : public Op {
 public:
  QkNorm(Heads heads, double epsilon, double gain_offset)
      : heads_(heads), epsilon_(static_cast<float>(epsilon)), gain_offset_(static_cast<float>(gain_offset)) {}

 private:
  enum Input { qkv, query_gain, key_gain };

  std::string_view type() const override { return "qk_norm"; }
  std::string rule() const override {
    return fmt::format("qkv[b,s,{0}] query_gain[_] key_gain[_] -> y[b,s,{0}] statistics[b,s,k*{1}+1]",
                       qkv_dimension(heads_), heads_.group);
  }
  Cost cost(std::span<const TensorType> inputs) const override {
    const double normalised = static_cast<double>(heads_.group + 1) / static_cast<double>(heads_.group + 2);
    return per_element(inputs[qkv], 4 * normalised, 9 * normalised);
  }

  void forward(Emitter& at) const override {
    const View x = at.input(qkv);
    at.emit(kernels::HeadNorm{.shape = attention_shape(x.type, heads_),
                              .epsilon = epsilon_,
                              .x = x.ref,
                              .query_gain = at.input(query_gain).ref,
                              .key_gain = at.input(key_gain).ref,
                              .y = at.output(0).ref,
                              .statistics = at.output(1).ref,
                              .gain_offset = gain_offset_});
  }

  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(qkv) && !at.needs_gradient(query_gain) && !at.needs_gradient(key_gain)) return;
    const View x = at.input(qkv);
    at.emit(kernels::HeadNormBackward{.shape = attention_shape(x.type, heads_),
                                      .x = x.ref,
                                      .query_gain = at.input(query_gain).ref,
                                      .key_gain = at.input(key_gain).ref,
                                      .statistics = at.output(1).ref,
                                      .dy = at.output_gradient(0).ref,
                                      .dx = gradient_if_needed(at, qkv),
                                      .dquery_gain = gradient_if_needed(at, query_gain),
                                      .dkey_gain = gradient_if_needed(at, key_gain),
                                      .gain_offset = gain_offset_});
  }

  Heads heads_;
  float epsilon_, gain_offset_;
};

}  // namespace

TensorId qk_norm(Graph& graph, const std::string& name, TensorId qkv, TensorId query_gain, TensorId key_gain,
                 Heads heads, double epsilon, double gain_offset) {
  const TensorType packed = graph.type(qkv);
  const kernels::AttentionShape shape = attention_shape(packed, heads);
  return graph.add_node(name, std::make_shared<QkNorm>(heads, epsilon, gain_offset), {qkv, query_gain, key_gain},
                        {packed, {{shape.samples, shape.sequence, shape.heads + shape.kv_heads}, DType::f32}});
}

}  // namespace tessera::ops
