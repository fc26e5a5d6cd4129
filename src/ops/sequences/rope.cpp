#include <algorithm>
#include <cmath>
#include <numeric>

#include "../common.hpp"

namespace tessera::ops {
namespace {

class Rope : public Op {
 public:
  Rope(Heads heads, bool packed) : heads_(heads), packed_(packed) {}

 private:
  enum Input { qkv, table, positions };

  std::string_view type() const override { return "rope"; }
  std::string rule() const override {
    return fmt::format("qkv[b,s,{0}] {1} -> y[b,s,{0}]", qkv_dimension(heads_),
                       packed_ ? "table[_,_] positions[b,s]" : "table[s,_]");
  }
  Cost cost(std::span<const TensorType> inputs) const override {
    const double turned = static_cast<double>(heads_.group + 1) / static_cast<double>(heads_.group + 2);
    return per_element(inputs[0], 3 * turned, 3 * turned);
  }

  void forward(Emitter& at) const override { turn(at, false, at.input(qkv), at.output(0).ref); }
  void input_gradient(Emitter& at) const override {
    if (at.needs_gradient(qkv)) turn(at, true, at.output_gradient(0), at.input_gradient(qkv).ref);
  }

  void turn(Emitter& at, bool inverse, const View& in, Ref out) const {
    const int64_t turned = at.input(table).type.columns();
    at.emit(kernels::Rope{.shape = attention_shape(in.type, heads_),
                          .inverse = inverse,
                          .rotation = {at.input(table).ref, packed_ ? at.input(positions).ref : Ref{},
                                       packed_ ? at.input(table).type.rows() : 0, turned < heads_.width ? turned : 0},
                          .in = in.ref,
                          .out = out});
  }

  Heads heads_;
  bool packed_;
};

std::vector<float> angle_table(int64_t sequence, const std::vector<double>& frequencies, double amplitude) {
  const int64_t half = std::ssize(frequencies), width = 2 * half;
  std::vector<float> table(sequence * width);
  for (int64_t position = 0; position < sequence; ++position) {
    for (int64_t pair = 0; pair < half; ++pair) {
      // In double, because an fp32 angle blurs distant positions.
      const double angle = static_cast<double>(position) * frequencies[pair];
      table[position * width + pair] = static_cast<float>(amplitude * std::cos(angle));
      table[position * width + half + pair] = static_cast<float>(amplitude * std::sin(angle));
    }
  }
  return table;
}

}  // namespace

TensorId rope_table(Graph& graph, const std::string& name, int64_t sequence,
                    std::span<const double> inverse_frequencies, double amplitude) {
  const std::vector frequencies(inverse_frequencies.begin(), inverse_frequencies.end());
  return graph.add_constant(name, {{sequence, 2 * std::ssize(frequencies)}, DType::f32},
                            [=] { return constant_bytes<float>(angle_table(sequence, frequencies, amplitude)); });
}

RopeRows rope_by_length(Graph& graph, const std::string& name, int64_t sequence,
                        const std::array<std::vector<double>, 2>& inverse_frequencies, double amplitude, int64_t limit,
                        TensorId positions) {
  const bool packed = positions != no_tensor;
  const auto derive = [=](std::span<const int32_t> source, std::span<int32_t> rows) {
    for (int64_t first = 0, end = 0; first < std::ssize(rows); first = end) {
      for (end = first + 1; end % sequence != 0 && (!packed || source[end] != 0);) ++end;
      const int64_t length = packed ? end - first : std::ranges::count(source.subspan(first, sequence), 1);
      std::iota(&rows[first], &rows[first] + (end - first), static_cast<int32_t>(length > limit ? sequence : 0));
    }
  };
  const auto both_tables = [=] {
    std::vector<float> table = angle_table(sequence, inverse_frequencies[0], amplitude);
    std::ranges::copy(angle_table(sequence, inverse_frequencies[1], amplitude), std::back_inserter(table));
    return constant_bytes<float>(table);
  };
  const TensorId source = packed ? positions : real_token_feed(graph, sequence);
  const TensorId rows = graph.add_feed(name + ".rows", graph.row_type(source), {.source = source, .derive = derive});
  return {graph.add_constant(name, {{2 * sequence, 2 * std::ssize(inverse_frequencies[0])}, DType::f32}, both_tables),
          rows};
}

TensorId rope(Graph& graph, const std::string& name, TensorId qkv, TensorId table, Heads heads, TensorId positions) {
  std::vector<TensorId> inputs = {qkv, table};
  if (positions != no_tensor) inputs.push_back(positions);
  return graph.add_node(name, std::make_shared<Rope>(heads, positions != no_tensor), inputs, {graph.type(qkv)});
}

}  // namespace tessera::ops
