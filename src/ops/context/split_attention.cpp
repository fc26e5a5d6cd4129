#include "split_attention.hpp"

#include "tessera/ops/arrays.hpp"

namespace tessera::ops {
namespace {

// Its saved tensors are laid out as its method needs them. The rule only gives their sizes. The next op saves the
// result, so the backward pass trades that again and keeps no second copy.
struct SplitOperands {
  enum Input { qkv, offsets, positions };
  enum Output { y, statistics, traded_qkv };

  SplitOperands(Emitter& emitter, Heads heads, const kernels::AttentionForm& given, bool packed)
      : at(emitter), own(attention_shape(at.input(qkv).type, heads)), form(given) {
    if (packed) form.positions = at.input(positions).ref;
  }
  Ref buffer(const char* name, int64_t elements) const { return at.temporary(name, elements * size_of(own.type)); }

  Emitter& at;
  kernels::AttentionShape own;
  kernels::AttentionForm form;
  Split among = at.input(qkv).splits[1];
  Exchange exchange{at, among, own.type};
  int64_t parts = among.parts, queries = own.out_width(), keys = own.kv_heads * own.head_width;
};

// Ranks trade their positions of all heads for all positions of some, as in Ulysses.
class ByHeads : SplitOperands {
 public:
  explicit ByHeads(const SplitOperands& operands) : SplitOperands(operands) {}

  void forward() const {
    to_heads({queries, keys, keys}, at.input(qkv).ref, at.output(traded_qkv).ref);
    at.emit(kernels::Attention{.shape = whole_,
                               .qkv = at.output(traded_qkv).ref,
                               .out = out_,
                               .statistics = at.output(statistics).ref,
                               .form = form});
    to_positions({queries}, out_, at.output(y).ref);
  }

  void backward() const {
    const Ref dout = buffer("dout", own.tokens() * queries), dqkv = buffer("dqkv", own.tokens() * own.qkv_width());
    to_heads({queries}, at.output(y).ref, out_);
    to_heads({queries}, at.output_gradient(y).ref, dout);
    at.emit(kernels::AttentionBackward{.shape = whole_,
                                       .qkv = at.output(traded_qkv).ref,
                                       .out = out_,
                                       .statistics = at.output(statistics).ref,
                                       .dout = dout,
                                       .dqkv = dqkv,
                                       .form = form});
    to_positions({queries, keys, keys}, dqkv, at.input_gradient(qkv).ref);
  }

 private:
  // A rank's pieces of this one's tokens, and then of a whole sample.
  std::pair<kernels::Interleaving, kernels::Interleaving> pieces(Shape widths) const {
    int64_t total = 0;
    for (int64_t& width : widths) total += width /= parts;
    return {exchange.pieces(own.tokens(), widths), exchange.pieces(own.samples, {own.sequence * total})};
  }
  void to_heads(const Shape& widths, Ref in, Ref out) const {
    const auto [of_tokens, of_sample] = pieces(widths);
    exchange.trade(of_tokens, in, of_sample, out);
  }
  void to_positions(const Shape& widths, Ref in, Ref out) const {
    const auto [of_tokens, of_sample] = pieces(widths);
    exchange.trade(of_sample, in, of_tokens, out);
  }

  Ref out_ = buffer("out", own.tokens() * queries);
  kernels::AttentionShape whole_{own.samples,          own.sequence* parts, own.heads / parts,
                                 own.kv_heads / parts, own.head_width,      own.type};
};

// Each rank gathers all keys and values. Later queries see more of them, so the ranks first deal their queries out in
// stripes: each gets one stripe of every rank's run, and so about as much work.
class ByGathering : SplitOperands {
 public:
  explicit ByGathering(const SplitOperands& operands) : SplitOperands(operands) {}

  void forward() const {
    const Ref mine = stripes_ > 1 ? buffer("queries", own.tokens() * queries) : saved_queries_;
    at.emit(halves(kernels::Borders::Move::take, at.input(qkv).ref, mine, saved_keys_));
    if (stripes_ > 1) deal(mine, saved_queries_);
    for_each_stripe([&](const kernels::Attention& kernel, int64_t /*sample*/, int64_t /*offset*/) { at.emit(kernel); });
    if (stripes_ > 1) deal(results_, at.output(y).ref);
  }

  void backward() const {
    const auto like_queries = [&](const char* name) { return buffer(name, own.tokens() * queries); };
    const Ref dout = stripes_ > 1 ? like_queries("dout") : at.output_gradient(y).ref, dq = like_queries("dqueries");
    if (stripes_ > 1) {
      deal(at.output(y).ref, results_);
      deal(at.output_gradient(y).ref, dout);
    }
    const int64_t sum_bytes = own.samples * sample_keys_ * size_of(DType::f32);
    const Ref sums = at.temporary("dkeys", sum_bytes), terms = buffer("dkeys_of_stripe", sample_keys_);
    at.emit(kernels::Zero{.bytes = sum_bytes, .out = sums});
    for_each_stripe([&](const kernels::Attention& k, int64_t sample, int64_t offset) {
      at.emit(kernels::AttentionBackward{
          k.shape, k.qkv, k.out, k.statistics, dout.advanced(offset), dq.advanced(offset), {}, k.form, terms});
      const Ref sum = sums.advanced(sample * sample_keys_ * size_of(DType::f32));
      at.emit(kernels::Add{
          .count = k.form.keys * 2 * keys, .type = DType::f32, .b_type = own.type, .a = sum, .b = terms, .out = sum});
    });
    const Exchange wide(at, among, DType::f32);
    Ref dkeys = wide.sum(wide.pieces(own.samples, {sample_keys_ / parts}), sums);
    if (own.type != DType::f32) {
      const Ref narrow = buffer("narrow_dkeys", own.tokens() * 2 * keys);
      at.emit(kernels::Convert{.count = own.tokens() * 2 * keys,
                               .in_type = DType::f32,
                               .out_type = own.type,
                               .in = std::exchange(dkeys, narrow),
                               .out = narrow});
    }
    const Ref mine = stripes_ > 1 ? like_queries("own_dqueries") : dq;
    if (stripes_ > 1) deal(dq, mine);
    at.emit(halves(kernels::Borders::Move::put, at.input_gradient(qkv).ref, mine, dkeys));
  }

 private:
  kernels::Borders halves(kernels::Borders::Move move, Ref packed, Ref of_queries, Ref of_keys) const {
    return {move, own.tokens(), own.qkv_width(), queries, 2 * keys, own.type, packed, of_queries, {}, of_keys};
  }
  // It is its own inverse.
  void deal(Ref in, Ref out) const {
    const kernels::Interleaving shape = exchange.pieces(own.samples, {length_ * queries});
    exchange.trade(shape, in, shape, out);
  }

  template <class Visit>
  void for_each_stripe(const Visit& visit) const {
    const Ref all = exchange.gather(exchange.pieces(own.samples, {sample_keys_ / parts}), saved_keys_);
    const int64_t index_bytes = size_of(DType::i32), sequence = parts * own.sequence;
    for (int64_t index = 0; index < own.samples * stripes_; ++index) {
      const int64_t sample = index / stripes_, stripe = index % stripes_,
                    offset = index * length_ * queries * size_of(own.type);
      kernels::AttentionForm seen = form;
      if (form.positions) seen.positions = form.positions.advanced(sample * sequence * index_bytes);
      seen.kv = all.advanced(sample * sample_keys_ * size_of(own.type));
      seen.keys = (stripe + 1) * sequence / stripes_;
      seen.query_offset = at.input(offsets).ref.advanced(stripe * index_bytes);
      visit(kernels::Attention{{1, length_, own.heads, own.kv_heads, own.head_width, own.type},
                               saved_queries_.advanced(offset),
                               results_.advanced(offset),
                               at.output(statistics).ref.advanced(index * length_ * own.heads * size_of(DType::f32)),
                               {},
                               seen},
            sample, offset);
    }
  }

  int64_t stripes_ = at.input(offsets).type.columns(), length_ = own.sequence / stripes_;
  int64_t sample_keys_ = parts * own.sequence * 2 * keys;
  Ref saved_queries_ = at.output(traded_qkv).ref,
      saved_keys_ = saved_queries_.advanced(own.tokens() * queries * size_of(own.type));
  Ref results_ = stripes_ > 1 ? buffer("out", own.tokens() * queries) : at.output(y).ref;
};

class SplitAttention : public RuledOp {
 public:
  SplitAttention(const std::string& rule, Heads heads, const AttentionOptions& options, bool costly)
      : RuledOp(rule),
        heads_(heads),
        form_{.window = options.window, .scale = static_cast<float>(options.scale)},
        packed_(options.positions != no_tensor),
        costly_(costly) {}

 private:
  std::string_view type() const override { return "attention"; }
  size_t costly_outputs() const override { return costly_ ? 2 : 0; }
  Cost cost(std::span<const TensorType> inputs) const override {
    const double matmuls =
        kernels::AttentionGeometry{attention_shape(inputs[0], heads_), form_}.matmuls(2).matmul_operations;
    return {matmuls, 2 * matmuls};
  }

  void forward(Emitter& at) const override {
    const SplitOperands operands(at, heads_, form_, packed_);
    trades_heads(operands) ? ByHeads(operands).forward() : ByGathering(operands).forward();
  }
  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(0)) return;
    const SplitOperands operands(at, heads_, form_, packed_);
    trades_heads(operands) ? ByHeads(operands).backward() : ByGathering(operands).backward();
  }
  static bool trades_heads(const SplitOperands& operands) { return operands.own.kv_heads % operands.parts == 0; }

  Heads heads_;
  kernels::AttentionForm form_;
  bool packed_, costly_;
};

}  // namespace

TensorId split_attention(Graph& graph, const std::string& name, TensorId qkv, Heads heads,
                         const AttentionOptions& options) {
  const TensorType in = graph.type(qkv);
  const kernels::AttentionShape shape = attention_shape(in, heads);
  const int64_t parts = graph.context.parts, run = shape.sequence / parts;
  // Under a window, all ranks have equal work already.
  const int64_t stripes = run % parts == 0 && options.window == 0 ? parts : 1;
  const auto offset_of = [=](int64_t index) {
    const int64_t offset = index % stripes * run + index / stripes * (run / stripes);
    return static_cast<double>(offset);
  };
  std::vector<TensorId> inputs = {qkv,
                                  table(graph, step_name(name, "offsets"), {{parts, stripes}, DType::i32}, offset_of)};
  const bool packed = options.positions != no_tensor;
  if (packed) inputs.push_back(options.positions);
  const std::string rule =
      fmt::format("qkv[b,{0},{1}] offsets[p,_]{2} -> y[b,{0},k*{3}] statistics[b,{0},k*{4}] traded_qkv[b,{0},{1}]",
                  in_parts(graph, shape.sequence), qkv_dimension(heads), packed ? " positions[b,_]" : "",
                  heads.group * heads.width, heads.group);
  const TensorType out = in.with_columns(shape.out_width());
  // From about there on, it takes as long as all of a block's products.
  const bool costly = (options.window > 0 ? options.window : shape.sequence) >= 8 * shape.out_width();
  return graph.add_node(name, std::make_shared<SplitAttention>(rule, heads, options, costly), inputs,
                        {out, {{shape.samples, shape.sequence, shape.heads}, DType::f32}, in});
}

}  // namespace tessera::ops
