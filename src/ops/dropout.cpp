#include "common.hpp"
#include "dropout_mask.hpp"
#include "tessera/core/random.hpp"

namespace tessera::ops {
namespace {

class Dropout : public RuledOp {
 public:
  Dropout(const std::string& rule, double rate) : RuledOp(rule), rate_(static_cast<float>(rate)) {}

 private:
  enum Input { x, key, step, positions };

  std::string_view type() const override { return "dropout"; }
  Cost cost(std::span<const TensorType> inputs) const override { return per_element(inputs[x], 1, 1); }

  void forward(Emitter& at) const override {
    if (at.training()) {
      mask(at, at.input(x), at.output(0));
    } else {
      at.alias(at.output(0), at.input(x));
    }
  }

  void input_gradient(Emitter& at) const override {
    if (at.needs_gradient(x)) mask(at, at.output_gradient(0), at.input_gradient(x));
  }

  void mask(Emitter& at, const View& in, const View& out) const {
    at.emit(DropoutMask{rate_, at.input(key).ref, at.input(step).ref, at.input(positions).ref}.apply(in, out.ref));
  }

  float rate_;
};

}  // namespace

kernels::Dropout DropoutMask::apply(const View& in, Ref out) const {
  // A sample's rows are its first dimension, unless that is its only one.
  const bool has_rows = in.type.shape.size() > 2;
  const int64_t rows = has_rows ? in.type.shape[1] : 1;
  const int64_t columns = in.type.elements() / in.type.shape[0] / rows;
  const Split& across = in.splits[has_rows ? 2 : 1];
  return {.samples = in.type.shape[0],
          .rows = rows,
          .columns = columns,
          .whole_columns = columns * across.parts,
          .rate = rate,
          .type = in.type.dtype,
          .key = key,
          .step = step,
          .positions = sample_indices,
          .row_part = has_rows ? in.splits[1].part : Ref{},
          .column_part = across.part,
          .in = in.ref,
          .out = out};
}

TensorId dropout_key(Graph& graph, const std::string& name, uint64_t seed) {
  const uint64_t key = random_key(seed, fmt::format("{}.{}", graph.sections.back(), name));
  return graph.add_constant(name + ".key", {{2}, DType::i32}, [key] { return constant_bytes(std::span(&key, 1)); });
}

TensorId dropout(Graph& graph, const std::string& name, TensorId x, double rate, uint64_t seed) {
  const TensorId stored = dropout_key(graph, name, seed);
  const std::string rule =
      fmt::format("x[{0}] key[_] step[_] positions[b] -> y[{0}]", Factors(graph, x).whole_from(3).text());
  return graph.add_node(name, std::make_shared<Dropout>(rule, rate),
                        {x, stored, graph.step, graph.feed(sample_index_feed)}, {graph.type(x)});
}

}  // namespace tessera::ops
