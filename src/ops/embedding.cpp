#include <algorithm>
#include <bit>
#include <numeric>

#include "context/parts.hpp"
#include "tessera/ops/arrays.hpp"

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

class Embedding : public RuledOp {
 public:
  Embedding(const std::string& rule, int64_t padding_id) : RuledOp(rule), padding_id_(padding_id) {}

 private:
  enum Input { ids, order, table };

  std::string_view type() const override { return "embedding"; }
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
    const int64_t tokens =
        (at.input(ids).splits[1].parts > 1 ? 1 : at.input(order).run_samples) * at.input(ids).type.columns();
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
          .dtable = rows.ref,
          .padding_id = padding_id_});
    }
  }

  int64_t padding_id_;
};

// With context ranks, `order` sorts each one's part of each sample on its own.
TensorId add_lookup(Graph& graph, const std::string& name, TensorId ids, TensorId order, TensorId table,
                    const std::string& positions, int64_t padding_id = -1) {
  Shape shape = graph.type(ids).shape;
  shape.push_back(graph.type(table).columns());
  const std::string rule = fmt::format("ids[b,{0}] order[b,{0}] table[v,c] -> y[b,{0},c]", positions);
  return graph.add_node(name, std::make_shared<Embedding>(rule, padding_id), {ids, order, table},
                        {{shape, DType::f32}});
}

TensorId sequence_feed(Graph& graph, const std::string& name, int64_t sequence, Feed kind) {
  const TensorId feed = graph.add_feed(name, {{sequence}, DType::i32}, std::move(kind));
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

TensorId embedding(Graph& graph, const std::string& name, TensorId ids, TensorId table, int64_t padding_id) {
  Feed::Derivation derive = sort_by_token;
  if (graph.context_dimension(ids)) {
    derive = [length = graph.type(ids).columns() / graph.context.parts](std::span<const int32_t> tokens,
                                                                        std::span<int32_t> order) {
      for (int64_t first = 0; first < std::ssize(tokens); first += length)
        sort_by_token(tokens.subspan(first, length), order.subspan(first, length));
    };
  }
  const TensorId order =
      graph.add_feed(graph.tensors[ids].name + ".order", graph.row_type(ids), {.source = ids, .derive = derive});
  return add_lookup(graph, name, ids, order, table, positions_in_parts(graph, ids), padding_id);
}

TensorId position_lookup(Graph& graph, const std::string& name, TensorId tokens, TensorId rows) {
  const TensorType type = graph.type(tokens);
  const auto counting = [&](const char* role, int64_t period) {
    const TensorId own =
        table(graph, step_name(name, role), type, [=](int64_t index) { return static_cast<double>(index % period); });
    graph.tensors[own].leading = graph.tensors[tokens].leading;
    return own;
  };
  const TensorId ids = counting("ids", type.columns());
  return add_lookup(graph, name, ids, counting("order", type.columns() / graph.context.parts), rows,
                    positions_in_parts(graph, tokens));
}

}  // namespace tessera::ops
