#include "common.hpp"

namespace tessera::ops {
namespace {

// A loss's own gradient is known beforehand, so both of these form their input's in the forward pass.
enum Input { x, targets, step, values };

class CrossEntropy : public RuledOp {
 public:
  using RuledOp::RuledOp;

 private:
  std::string_view type() const override { return "cross_entropy"; }
  Cost cost(std::span<const TensorType> inputs) const override { return per_element(inputs[x], 4, 3); }

  void forward(Emitter& at) const override {
    const kernels::LineShape shape = lines_along(at.input(x).type, 1);
    const Ref losses = at.temporary("losses", shape.lines() * size_of(DType::f32));
    const Ref hits = at.temporary("hits", shape.lines() * size_of(DType::f32));
    const Ref dx = gradient_if_needed(at, x);
    at.emit(kernels::SoftmaxCrossEntropy{.shape = shape,
                                         .logits = at.input(x).ref,
                                         .targets = at.input(targets).ref,
                                         .losses = losses,
                                         .hits = hits,
                                         .step = dx ? at.input(step).ref : Ref{},
                                         .dlogits = dx});
    at.emit(kernels::Sum{.count = shape.lines(), .in = losses, .total = at.output(0).ref});
    at.emit(kernels::Sum{.count = shape.lines(), .in = hits, .total = at.output(1).ref});
  }
};

class SquaredError : public RuledOp {
 public:
  using RuledOp::RuledOp;

 private:
  std::string_view type() const override { return "squared_error"; }
  Cost cost(std::span<const TensorType> inputs) const override { return per_element(inputs[x], 3, 1); }

  void forward(Emitter& at) const override {
    const View predictions = at.input(x);
    const int64_t count = predictions.type.elements(), samples = predictions.type.shape[0];
    const Ref errors = at.temporary("errors", count * size_of(DType::f32));
    const Ref dx = gradient_if_needed(at, x);
    at.emit(kernels::MeanSquaredError{.samples = samples,
                                      .width = count / samples,
                                      .type = predictions.type.dtype,
                                      .predictions = predictions.ref,
                                      .values = at.input(values).ref,
                                      .targets = at.input(targets).ref,
                                      .errors = errors,
                                      .step = dx ? at.input(step).ref : Ref{},
                                      .dpredictions = dx});
    at.emit(kernels::Sum{.count = count, .squares = true, .in = errors, .total = at.output(0).ref});
  }
};

}  // namespace

TensorId cross_entropy(Graph& graph, const std::string& name, TensorId logits) {
  const Factors factors(graph, logits);
  const std::string rule = fmt::format("logits[{}] targets[{}] step[_] -> loss[] correct[]",
                                       factors.with(1, "_").text(), factors.without(1).text());
  const Shape row = graph.row_type(logits).shape;
  const TensorId classes =
      graph.add_feed("targets", {Shape(row.begin() + 1, row.end()), DType::i32}, {.classes = row.front()});
  const TensorId loss =
      graph.add_node(name, std::make_shared<CrossEntropy>(rule), {logits, classes, graph.step}, {sum_type, sum_type});
  graph.add_result(loss_result, Result::Kind::sum, loss);
  graph.add_result("accuracy", Result::Kind::sum, graph.nodes.back().outputs[1]);
  return loss;
}

TensorId squared_error(Graph& graph, const std::string& name, TensorId predictions) {
  const std::string rule =
      fmt::format("predictions[{0}] targets[b] step[_] values[{0}] -> loss[]", Factors(graph, predictions).text());
  const TensorId scored = graph.add_feed("targets", {{}, DType::i32});
  const TensorId wanted =
      graph.add_feed("target_values", {graph.row_type(predictions).shape, DType::f32}, {.streamed = true});
  const TensorId loss =
      graph.add_node(name, std::make_shared<SquaredError>(rule), {predictions, scored, graph.step, wanted}, {sum_type});
  graph.add_result(loss_result, Result::Kind::sum, loss);
  return loss;
}

}  // namespace tessera::ops
