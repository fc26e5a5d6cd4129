#include <algorithm>
#include <bit>
#include <numeric>

#include "common.hpp"

namespace tessera::ops {
namespace {

// A radix sort, lowest digit first: two passes for a vocabulary of up to four million.
void sort_by_token(std::span<const int32_t> tokens, std::span<int32_t> order) {
  constexpr int widest_digit = 11;
  std::iota(order.begin(), order.end(), 0);
  const auto bits = static_cast<int>(std::bit_width(static_cast<uint32_t>(std::ranges::max(tokens))));
  if (bits == 0) return;
  const auto digit_bits = static_cast<int>(ceil_divide(bits, ceil_divide(bits, widest_digit)));
  std::vector<int32_t> next(size_t{1} << digit_bits);
  std::vector<int32_t> previous;
  for (int shift = 0; shift < bits; shift += digit_bits) {
    const auto digit = [&](int32_t token) { return (token >> shift) & ((1 << digit_bits) - 1); };
    std::ranges::fill(next, 0);
    for (const int32_t token : tokens) ++next[digit(token)];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
    previous.assign(order.begin(), order.end());
    for (const int32_t index : previous) order[next[digit(tokens[index])]++] = index;
  }
}

class Embedding : public Op {
  enum Input { ids, order, table };

  std::string_view type() const override { return "embedding"; }
  std::string rule() const override { return "ids[b,_] order[b,_] table[v,c] -> y[b,_,c]"; }
  Cost cost(std::span<const TensorType> inputs) const override {
    return per_element(inputs[ids], 0, static_cast<double>(inputs[table].columns()));
  }

  void forward(Emitter& at) const override {
    const View rows = at.input(table);
    at.emit(kernels::Embed{.tokens = at.input(ids).type.elements(),
                           .width = rows.type.columns(),
                           .rows = rows.type.rows(),
                           .part = rows.splits[0].part,
                           .table_type = rows.type.dtype,
                           .ids = at.input(ids).ref,
                           .table = rows.ref,
                           .out = at.output(0).ref});
  }

  void weight_gradient(Emitter& at) const override {
    if (!at.needs_gradient(table)) return;
    const View rows = at.input_gradient(table);
    const int64_t tokens = at.input(order).run_samples * at.input(ids).type.columns();
    for (int64_t first = 0; first < at.input(ids).type.elements(); first += tokens) {
      const int64_t offset = first * size_of(DType::i32);
      at.emit(kernels::EmbedBackward{
          .tokens = tokens,
          .width = rows.type.columns(),
          .rows = rows.type.rows(),
          .part = rows.splits[0].part,
          .ids = at.input(ids).ref.advanced(offset),
          .order = at.input(order).ref.advanced(offset),
          .dout = at.output_gradient(0).ref.advanced(first * rows.type.columns() * size_of(DType::f32)),
          .dtable = rows.ref});
    }
  }
};

TensorId sequence_feed(Graph& graph, const std::string& name, int64_t sequence, Feed kind) {
  const TensorId feed = graph.add_feed(name, {{sequence}, DType::i32}, kind);
  graph.tensors[feed].leading = {Dimension::sample, Dimension::sequence};
  return feed;
}

}  // namespace

TensorId token_feed(Graph& graph, int64_t sequence, int64_t vocabulary) {
  return sequence_feed(graph, "tokens", sequence, {.classes = vocabulary});
}
TensorId real_token_feed(Graph& graph, int64_t sequence) {
  return sequence_feed(graph, "real_tokens", sequence, {.classes = 2});
}
TensorId position_feed(Graph& graph, int64_t sequence) {
  return sequence_feed(graph, "positions", sequence, {.holds_positions = true});
}

TensorId embedding(Graph& graph, const std::string& name, TensorId ids, TensorId table) {
  const TensorId order =
      graph.add_feed(graph.tensors[ids].name + ".order", graph.row_type(ids), {.source = ids, .derive = sort_by_token});
  Shape shape = graph.type(ids).shape;
  shape.push_back(graph.type(table).columns());
  return graph.add_node(name, std::make_shared<Embedding>(), {ids, order, table}, {{shape, DType::f32}});
}

}  // namespace tessera::ops
