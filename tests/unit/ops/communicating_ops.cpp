#include "communicating_ops.hpp"

#include "catch.hpp"
#include "op_harness.hpp"

namespace tessera::test {
namespace {

constexpr int64_t float_bytes = size_of(DType::f32);

void copy_floats(Emitter& at, int64_t count, Ref from, Ref to) {
  at.emit(kernels::Convert{.count = count, .in_type = DType::f32, .out_type = DType::f32, .in = from, .out = to});
}

void add_floats(Emitter& at, int64_t count, Ref a, Ref b, Ref out) {
  at.emit(kernels::Add{.count = count, .type = DType::f32, .b_type = DType::f32, .a = a, .b = b, .out = out});
}

class Roll : public Op {
  std::string_view type() const override { return "roll"; }
  std::string rule() const override { return "+x[b,s,c] -> y[b,s,c]"; }
  Cost cost(std::span<const TensorType> /*inputs*/) const override { return {}; }

  void forward(Emitter& at) const override { move(at, at.input(0), at.output(0).ref, true); }
  void input_gradient(Emitter& at) const override {
    if (at.needs_gradient(0)) move(at, at.output_gradient(0), at.input_gradient(0).ref, false);
  }

  static void move(Emitter& at, const View& in, Ref out, bool up) {
    const int64_t rows = in.type.shape[1], columns = in.type.columns();
    const int64_t held = in.type.shape[0], row_bytes = columns * float_bytes;
    const auto row = [&](Ref all, int64_t sample, int64_t index) {
      return all.advanced((sample * rows + index) * row_bytes);
    };
    const Ref edges = at.temporary("edges", held * row_bytes);
    for (int64_t sample = 0; sample < held; ++sample)
      copy_floats(at, columns, row(in.ref, sample, up ? rows - 1 : 0), edges.advanced(sample * row_bytes));
    const Ref halo = at.collective(up ? CollectiveKind::shift_up : CollectiveKind::shift_down, DType::f32,
                                   held * columns, edges, in.splits[1]);
    for (int64_t sample = 0; sample < held; ++sample) {
      copy_floats(at, columns, halo.advanced(sample * row_bytes), row(out, sample, up ? 0 : rows - 1));
      if (rows > 1)
        copy_floats(at, (rows - 1) * columns, row(in.ref, sample, up ? 0 : 1), row(out, sample, up ? 1 : 0));
    }
  }
};

class AddTotal : public Op {
 public:
  AddTotal(Summation summation, bool has_state) : summation_(summation), has_state_(has_state) {}

 private:
  std::string_view type() const override { return "add_total"; }
  std::string rule() const override { return has_state_ ? "x[b,_,c] state[_,c] -> y[b,_,c]" : "x[b,_,c] -> y[b,_,c]"; }
  Cost cost(std::span<const TensorType> /*inputs*/) const override { return {}; }

  void forward(Emitter& at) const override {
    const Ref total = spread(at, at.input(0), at.output(0).ref);
    if (has_state_ && at.training())
      add_floats(at, at.input(1).type.elements(), at.input(1).ref, total, at.input(1).ref);
  }
  void input_gradient(Emitter& at) const override {
    if (at.needs_gradient(0)) spread(at, at.output_gradient(0), at.input_gradient(0).ref);
  }

  // Of `terms` arrays end to end.
  static Ref local_sum(Emitter& at, Ref in, int64_t terms, int64_t count) {
    const Ref total = at.temporary("total", count * float_bytes);
    copy_floats(at, count, in, total);
    for (int64_t term = 1; term < terms; ++term)
      add_floats(at, count, total, in.advanced(term * count * float_bytes), total);
    return total;
  }

  Ref global_sum(Emitter& at, Ref own, int64_t count, const Split& among) const {
    if (summation_ == Summation::all_reduce)
      return at.collective(CollectiveKind::all_reduce, DType::f32, count, own, among);
    const int64_t part = count / among.parts;
    const Ref summed =
        summation_ == Summation::all_to_all
            ? local_sum(at, at.collective(CollectiveKind::all_to_all, DType::f32, part, own, among), among.parts, part)
            : at.collective(CollectiveKind::reduce_scatter, DType::f32, part, own, among);
    return at.collective(CollectiveKind::all_gather, DType::f32, part, summed, among);
  }

  Ref spread(Emitter& at, const View& in, Ref out) const {
    const int64_t held = in.type.shape[0], count = in.type.elements() / held;
    const Ref total = global_sum(at, local_sum(at, in.ref, held, count), count, in.splits[0]);
    for (int64_t offset = 0; offset < in.type.bytes(); offset += count * float_bytes)
      add_floats(at, count, in.ref.advanced(offset), total, out.advanced(offset));
    return total;
  }

  Summation summation_;
  bool has_state_;
};

}  // namespace

TensorId roll(Graph& graph, const std::string& name, TensorId x) {
  return graph.add_node(name, std::make_shared<Roll>(), {x}, {graph.type(x)});
}

TensorId add_total(Graph& graph, const std::string& name, TensorId x, Summation summation, TensorId state) {
  std::vector<TensorId> inputs = {x, state};
  std::erase(inputs, no_tensor);
  return graph.add_node(name, std::make_shared<AddTotal>(summation, state != no_tensor), inputs, {graph.type(x)});
}

TEST_CASE("op: one that exchanges halos with its neighbours", "[ops]") {
  constexpr int64_t length = 12, features = 12, size = length * features;
  OneOp graph(length);
  roll(graph, "op", graph.activation(features));
  check_op(graph, [](const std::vector<Values>& in) {
    return matrix(samples, size, [&](int64_t b, int64_t i) { return in[0][b * size + (i + size - features) % size]; });
  });
}

TEST_CASE("op: one that sums over the ranks that share out the samples", "[ops]") {
  constexpr int64_t length = 12, features = 12, size = length * features;
  for (const Summation summation : {Summation::all_reduce, Summation::scatter_and_gather, Summation::all_to_all}) {
    OneOp graph(length);
    add_total(graph, "op", graph.activation(features), summation);
    check_op(graph, [](const std::vector<Values>& in) {
      return matrix(samples, size, [&](int64_t b, int64_t i) {
        return in[0][b * size + i] + sum(samples, [&](int64_t other) { return in[0][other * size + i]; });
      });
    });
  }
}

}  // namespace tessera::test
