#include "common.hpp"
#include "matmuls.hpp"

namespace tessera::ops {
namespace {

// The loss's own gradient is known beforehand, so each block's logits give the loss and both gradients at once, in
// the forward pass, and are then dropped. Ranks that split the vocabulary exchange one number a token, and each
// counts the loss of the targets that it holds.
class OutputHead : public Op {
 public:
  OutputHead(int64_t classes, int64_t logit_bytes) : classes_(classes), logit_bytes_(logit_bytes) {}

 private:
  enum Input { x, weight, targets, step };

  std::string_view type() const override { return "output_head"; }
  std::string rule() const override { return "x[b,s,_] w[v,_] targets[b,s] step[_] -> loss[]"; }
  Cost cost(std::span<const TensorType> inputs) const override {
    return LinearMatmuls{inputs[x].rows(), inputs[x].columns(), classes_}.cost();
  }

  void forward(Emitter& at) const override {
    const LinearMatmuls whole = matmuls_of(at.input(x).type, at.input(weight).type, WeightOrder::out_in);
    const int64_t block = block_tokens(whole);
    const Ref logits = at.temporary("logits", block * whole.out * size_of(whole.type));
    const Ref losses = at.temporary("losses", whole.tokens * size_of(DType::f32));
    const Ref w = at.input(weight).ref;
    const Split vocabulary = at.input(weight).splits[0];
    const Ref dx = gradient_if_needed(at, x), dw = gradient_if_needed(at, weight);
    for (int64_t first = 0; first < whole.tokens; first += block) {
      LinearMatmuls part = whole;
      part.tokens = std::min(block, whole.tokens - first);
      const int64_t offset = first * whole.in * size_of(whole.type);
      const Ref rows = at.input(x).ref.advanced(offset);
      at.emit(part.forward(rows, w, logits));
      kernels::CrossEntropy loss{.rows = part.tokens,
                                 .columns = whole.out,
                                 .classes = classes_,
                                 .type = whole.type,
                                 .logits = logits,
                                 .targets = at.input(targets).ref.advanced(first * size_of(DType::i32)),
                                 .step = dx || dw ? at.input(step).ref : Ref{},
                                 .losses = losses.advanced(first * size_of(DType::f32))};
      if (vocabulary.parts > 1) share_log_sums(at, vocabulary, loss);
      at.emit(loss);
      if (dx) at.emit(part.input_gradient(logits, w, dx.advanced(offset)));
      if (dw) at.emit(part.weight_gradient(rows, logits, dw));
    }
    at.emit(kernels::Sum{.count = whole.tokens, .in = losses, .total = at.output(0).ref});
  }

  static void share_log_sums(Emitter& at, const Split& vocabulary, kernels::CrossEntropy& loss) {
    const Ref own = at.temporary("log_sums", loss.rows * size_of(DType::f32));
    at.emit(kernels::LogSumExp{.rows = loss.rows,
                               .columns = loss.columns,
                               .classes = loss.classes,
                               .type = loss.type,
                               .part = vocabulary.part,
                               .logits = loss.logits,
                               .log_sums = own});
    loss.parts = vocabulary.parts;
    loss.part = vocabulary.part;
    loss.log_sums = at.collective(CollectiveKind::all_gather, DType::f32, loss.rows, own, vocabulary);
  }

  // Equal blocks of whole tiles.
  int64_t block_tokens(const LinearMatmuls& whole) const {
    constexpr int64_t tile = 128;
    const int64_t most = std::max(logit_bytes_ / (whole.out * size_of(whole.type)) / tile, int64_t{1}) * tile;
    const int64_t blocks = ceil_divide(whole.tokens, most);
    return std::min(round_up(ceil_divide(whole.tokens, blocks), tile), whole.tokens);
  }

  int64_t classes_;
  int64_t logit_bytes_;
};

}  // namespace

TensorId output_head(Graph& graph, const std::string& name, TensorId x, TensorId weight, int64_t classes,
                     int64_t logit_bytes) {
  const TensorId targets = graph.add_feed("targets", {{graph.type(x).shape[1]}, DType::i32});
  const TensorId loss = graph.add_node(name, std::make_shared<OutputHead>(classes, logit_bytes),
                                       {x, weight, targets, graph.step}, {{{}, DType::f64}});
  graph.add_result(loss_result, Result::Kind::sum, loss);
  return loss;
}

}  // namespace tessera::ops
