#include <cmath>

#include "common.hpp"

namespace tessera::ops {
namespace {

class Rope : public Op {
 public:
  explicit Rope(Heads heads) : heads_(heads) {}

 private:
  std::string_view type() const override { return "rope"; }
  std::string rule() const override {
    return fmt::format("qkv[b,s,{0}] table[s,_] -> y[b,s,{0}]", qkv_dimension(heads_));
  }
  Cost cost(std::span<const TensorType> inputs) const override {
    const double turned = static_cast<double>(heads_.group + 1) / static_cast<double>(heads_.group + 2);
    return per_element(inputs[0], 3 * turned, 3 * turned);
  }

  void forward(Emitter& at) const override {
    const View qkv = at.input(0);
    at.emit(kernels::Rope{
        .shape = attention_shape(qkv.type, heads_), .table = at.input(1).ref, .in = qkv.ref, .out = at.output(0).ref});
  }

  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(0)) return;
    const View dy = at.output_gradient(0);
    at.emit(kernels::Rope{.shape = attention_shape(dy.type, heads_),
                          .inverse = true,
                          .table = at.input(1).ref,
                          .in = dy.ref,
                          .out = at.input_gradient(0).ref});
  }

  Heads heads_;
};

std::vector<float> angle_table(int64_t sequence, const std::vector<double>& frequencies) {
  const int64_t half = std::ssize(frequencies), head_width = 2 * half;
  std::vector<float> table(sequence * head_width);
  for (int64_t position = 0; position < sequence; ++position) {
    for (int64_t pair = 0; pair < half; ++pair) {
      // In double, because an fp32 angle blurs distant positions.
      const double angle = static_cast<double>(position) * frequencies[pair];
      table[position * head_width + pair] = static_cast<float>(std::cos(angle));
      table[position * head_width + half + pair] = static_cast<float>(std::sin(angle));
    }
  }
  return table;
}

}  // namespace

TensorId rope_table(Graph& graph, int64_t sequence, std::span<const double> inverse_frequencies) {
  const std::vector frequencies(inverse_frequencies.begin(), inverse_frequencies.end());
  return graph.add_constant("rope_table", {{sequence, 2 * std::ssize(frequencies)}, DType::f32},
                            [=] { return constant_bytes<float>(angle_table(sequence, frequencies)); });
}

TensorId rope(Graph& graph, const std::string& name, TensorId qkv, TensorId table, Heads heads) {
  return graph.add_node(name, std::make_shared<Rope>(heads), {qkv, table}, {graph.type(qkv)});
}

}  // namespace tessera::ops
