#include "context/parts.hpp"
#include "matmuls.hpp"

// A head never holds all its logits. It forms those of a block of tokens, uses them and drops them. Ranks that split
// the vocabulary exchange one number a token, and each counts the loss of the targets that it holds.
namespace tessera::ops {
namespace {

class Head : public Op {
 public:
  explicit Head(Vocabulary vocabulary) : vocabulary_(vocabulary) {}

 protected:
  enum Input { x, weight, targets, step, scored, reference };

  // The inputs, in the order in which the sweeps take their tokens.
  struct Tokens {
    Ref x, targets;
  };
  // What one sweep over the blocks does. Each array has an fp32 number for each token, in that order.
  struct Sweep {
    Tokens tokens;
    Ref logits, losses;
    bool gradients = false;
    bool has_logits = false;  // An earlier sweep has left those of the only block.
    Ref weights;
    float z_weight = 0;
    Ref z_losses;
  };

  static LinearMatmuls whole(const Emitter& at) {
    return matmuls_of(at.input(x).type, at.input(weight).type, WeightOrder::out_in);
  }
  static bool trains(const Emitter& at) { return at.needs_gradient(x) || at.needs_gradient(weight); }
  static Ref per_token(Emitter& at, const std::string& name) {
    return at.temporary(name, whole(at).tokens * size_of(DType::f32));
  }
  Ref logits(Emitter& at, const char* name = "logits") const {
    return at.temporary(name, block_tokens(at) * whole(at).out * size_of(whole(at).type));
  }

  Tokens tokens_in_order(Emitter& at) const {
    static_assert(unscored == -1);
    return {reordered(at, "x", {.row_bytes = row_bytes(at), .in = at.input(x).ref}),
            reordered(at, "targets", {.row_bytes = size_of(DType::i32), .filler = 0xff, .in = at.input(targets).ref})};
  }
  // Into the sweeps' order, or back.
  Ref reordered(Emitter& at, const std::string& name, kernels::ScoredFirst move) const {
    if (!vocabulary_.skips_unscored) return move.in;
    move.rows = whole(at).tokens;
    move.targets = at.input(targets).ref;
    if (!move.out) move.out = at.temporary(name + ".reordered", move.rows * move.row_bytes);
    at.emit(move);
    return move.out;
  }

  // Equal blocks of whole tiles.
  int64_t block_tokens(const Emitter& at) const {
    constexpr int64_t tile = 128;
    const LinearMatmuls all = whole(at);
    const int64_t most = std::max(vocabulary_.logit_bytes / (all.out * size_of(all.type)) / tile, int64_t{1}) * tile;
    const int64_t blocks = ceil_divide(all.tokens, most);
    return std::min(round_up(ceil_divide(all.tokens, blocks), tile), all.tokens);
  }

  void run(Emitter& at, const Sweep& sweep) const {
    const LinearMatmuls all = whole(at);
    const int64_t block = block_tokens(at);
    const Ref w = at.input(weight).ref;
    const Split split = at.input(weight).splits[0];
    const Ref result = sweep.gradients ? gradient_if_needed(at, x) : Ref{};
    const Ref dx = result && vocabulary_.skips_unscored ? at.temporary("dx", all.tokens * row_bytes(at)) : result;
    const Ref dw = sweep.gradients ? gradient_if_needed(at, weight) : Ref{};
    const Ref capped = vocabulary_.logit_cap > 0 ? logits(at, "capped") : Ref{};
    for (int64_t first = 0; first < all.tokens; first += block) {
      LinearMatmuls part = all;
      part.tokens = std::min(block, all.tokens - first);
      const int64_t offset = first * all.in * size_of(all.type);
      const Ref rows = sweep.tokens.x.advanced(offset);
      const Ref own_targets = sweep.tokens.targets.advanced(first * size_of(DType::i32));
      const auto multiply = [&](kernels::Matmul product) {
        if (vocabulary_.skips_unscored && !capped) product.targets = own_targets;
        at.emit(product);
      };
      const auto own = [&](const Ref& array) { return array ? array.advanced(first * size_of(DType::f32)) : Ref{}; };
      const int64_t count = part.tokens * all.out;
      const auto scale = [&](float factor, Ref in, Ref out) {
        at.emit(kernels::Pointwise{{kernels::Formula::Kind::affine, factor}, count, all.type, in, {}, out});
      };
      if (!sweep.has_logits || capped) multiply(part.forward(rows, w, capped ? capped : sweep.logits));
      if (capped) {
        scale(1 / vocabulary_.logit_cap, capped, capped);
        at.emit(kernels::Activate{ActivationFunction::tanh, count, all.type, capped, capped});
        scale(vocabulary_.logit_cap, capped, sweep.logits);
      }
      kernels::CrossEntropy loss{.rows = part.tokens,
                                 .columns = all.out,
                                 .classes = vocabulary_.classes,
                                 .type = all.type,
                                 .logits = sweep.logits,
                                 .targets = own_targets,
                                 .step = sweep.gradients ? at.input(step).ref : Ref{},
                                 .losses = own(sweep.losses),
                                 .weights = own(sweep.weights),
                                 .z_weight = sweep.z_weight,
                                 .z_losses = own(sweep.z_losses)};
      if (split.parts > 1) share_log_sums(at, split, loss);
      at.emit(loss);
      if (capped && sweep.gradients)
        at.emit(
            kernels::ActivateBackward{ActivationFunction::tanh, count, all.type, capped, sweep.logits, sweep.logits});
      if (dx) multiply(part.input_gradient(sweep.logits, w, dx.advanced(offset)));
      if (dw) multiply(part.weight_gradient(rows, sweep.logits, dw));
    }
    if (dx) reordered(at, "dx", {.row_bytes = row_bytes(at), .inverse = true, .in = dx, .out = result});
  }

 private:
  Cost cost(std::span<const TensorType> inputs) const override {
    return LinearMatmuls{inputs[x].rows(), inputs[x].columns(), vocabulary_.classes}.cost();
  }

  static int64_t row_bytes(const Emitter& at) { return whole(at).in * size_of(whole(at).type); }

  static void share_log_sums(Emitter& at, const Split& split, kernels::CrossEntropy& loss) {
    const Ref own = at.temporary("log_sums", loss.rows * size_of(DType::f32));
    at.emit(kernels::LogSumExp{.rows = loss.rows,
                               .columns = loss.columns,
                               .classes = loss.classes,
                               .type = loss.type,
                               .part = split.part,
                               .logits = loss.logits,
                               .log_sums = own});
    loss.parts = split.parts;
    loss.part = split.part;
    loss.log_sums = at.collective(CollectiveKind::all_gather, DType::f32, loss.rows, own, split);
  }

  Vocabulary vocabulary_;
};

// The loss's own gradient is known beforehand, so one sweep in the forward pass gives the loss and both gradients.
class OutputHead : public Head {
 public:
  OutputHead(Vocabulary vocabulary, double z_weight) : Head(vocabulary), z_weight_(static_cast<float>(z_weight)) {}

 private:
  std::string_view type() const override { return "output_head"; }
  std::string rule() const override {
    return fmt::format("x[b,s,_] w[v,_] targets[b,s] step[_] -> loss[]{}", z_weight_ > 0 ? " z_loss[]" : "");
  }

  void forward(Emitter& at) const override {
    const Sweep sweep{.tokens = tokens_in_order(at),
                      .logits = logits(at),
                      .losses = per_token(at, "losses"),
                      .gradients = trains(at),
                      .z_weight = z_weight_,
                      .z_losses = z_weight_ > 0 ? per_token(at, "z_losses") : Ref{}};
    run(at, sweep);
    const int64_t tokens = whole(at).tokens;
    at.emit(kernels::Sum{.count = tokens, .in = sweep.losses, .total = at.output(0).ref});
    if (sweep.z_losses) at.emit(kernels::Sum{.count = tokens, .in = sweep.z_losses, .total = at.output(1).ref});
  }

  float z_weight_;
};

// A token's weight in the gradient depends on both whole replies, so a first sweep forms only the losses.
class PreferenceHead : public Head {
 public:
  PreferenceHead(Vocabulary vocabulary, double beta, std::string positions)
      : Head(vocabulary), beta_(static_cast<float>(beta)), positions_(std::move(positions)) {}

 private:
  enum Output { loss, margin, accuracy, log_ratio };

  std::string_view type() const override { return "preference_head"; }
  std::string rule() const override {
    return fmt::format(
        "x[b,{0},_] w[v,_] targets[b,{0}] step[_] scored[b] reference[b] -> loss[] margin[] accuracy[] log_ratio[b]",
        positions_);
  }

  void forward(Emitter& at) const override {
    const int64_t tokens = whole(at).tokens, pairs = at.input(x).type.shape[0];
    const int64_t bytes = pairs * size_of(DType::f32);
    const Split split = at.input(weight).splits[0], context = at.input(x).splits[1];
    const Exchange exchange(at, context, DType::f32);
    const kernels::Interleaving rows = exchange.pieces(pairs, {tokens / pairs});
    const Sweep first{.tokens = tokens_in_order(at), .logits = logits(at), .losses = per_token(at, "losses")};
    run(at, first);
    const Ref losses = reordered(at, "losses", {.row_bytes = size_of(DType::f32), .inverse = true, .in = first.losses});
    const kernels::PreferenceLoss pair{
        .pairs = pairs,
        .length = context.parts * tokens / pairs / 2,
        .beta = beta_,
        .token_losses =
            exchange.gather(rows, at.collective(CollectiveKind::all_reduce, DType::f32, tokens, losses, split)),
        .scored = at.input(scored).ref,
        .references = at.input(reference).ref,
        .log_ratios = at.output(log_ratio).ref,
        .losses = at.temporary("pair_losses", bytes),
        .margins = at.temporary("margins", bytes),
        .hits = at.temporary("hits", bytes),
        .weights = trains(at) ? at.temporary("weights", rows.whole_bytes()) : Ref{}};
    at.emit(pair);
    // Ranks that split the vocabulary or a pair all have the whole results, which must count once.
    for (const Ref& result : {pair.log_ratios, pair.losses, pair.margins, pair.hits}) {
      for (const Split& own : {split, context}) {
        if (own.parts > 1) at.emit(kernels::KeepFirst{.bytes = bytes, .part = own.part, .data = result});
      }
    }
    at.emit(kernels::Sum{.count = pairs, .in = pair.losses, .total = at.output(loss).ref});
    at.emit(kernels::Sum{.count = pairs, .in = pair.margins, .total = at.output(margin).ref});
    at.emit(kernels::Sum{.count = pairs, .in = pair.hits, .total = at.output(accuracy).ref});
    if (!trains(at)) return;
    const Ref weights = context.parts > 1 ? per_token(at, "own_weights") : pair.weights;
    if (context.parts > 1) at.emit(kernels::Slice{rows, context.part, pair.weights, weights});
    run(at, {.tokens = first.tokens,
             .logits = first.logits,
             .losses = per_token(at, "losses.again"),
             .gradients = true,
             .has_logits = block_tokens(at) == tokens,
             .weights = reordered(at, "weights", {.row_bytes = size_of(DType::f32), .in = weights})});
  }

  float beta_;
  std::string positions_;  // In its rule.
};

TensorId target_feed(Graph& graph, TensorId x, Vocabulary vocabulary) {
  return graph.add_feed("targets", {{graph.type(x).shape[1]}, DType::i32}, {.classes = vocabulary.classes});
}

}  // namespace

TensorId output_head(Graph& graph, const std::string& name, TensorId x, TensorId weight, Vocabulary vocabulary,
                     double z_weight) {
  const TensorId loss = graph.add_node(name, std::make_shared<OutputHead>(vocabulary, z_weight),
                                       {x, weight, target_feed(graph, x, vocabulary), graph.step},
                                       std::vector<TensorType>(z_weight > 0 ? 2 : 1, sum_type));
  graph.add_result(loss_result, Result::Kind::sum, loss);
  if (z_weight > 0) graph.add_result("z_loss", Result::Kind::sum, graph.nodes.back().outputs[1]);
  return loss;
}

TensorId preference_head(Graph& graph, const std::string& name, TensorId x, TensorId weight, Vocabulary vocabulary,
                         double beta) {
  const std::vector<TensorId> inputs = {x,
                                        weight,
                                        target_feed(graph, x, vocabulary),
                                        graph.step,
                                        graph.add_feed("scored", {{}, DType::i32}),
                                        graph.add_feed(reference_feed, {{}, DType::f32})};
  const TensorType per_pair = {{graph.type(x).shape[0]}, DType::f32};
  graph.add_node(name, std::make_shared<PreferenceHead>(vocabulary, beta, positions_in_parts(graph, x)), inputs,
                 {sum_type, sum_type, sum_type, per_pair});
  const std::vector<TensorId> outputs = graph.nodes.back().outputs;
  graph.add_result(loss_result, Result::Kind::sum, outputs[0]);
  graph.add_result("margin", Result::Kind::sum, outputs[1]);
  graph.add_result("accuracy", Result::Kind::sum, outputs[2]);
  graph.add_result(log_ratio_result, Result::Kind::measured_rows, outputs[3]);
  return outputs[0];
}

}  // namespace tessera::ops
