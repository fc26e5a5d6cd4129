#include "context/parts.hpp"

namespace tessera::ops {
namespace {

// A loss's own gradient is known beforehand, so both of these form their input's in the forward pass.
enum Input { x, targets, step, values, weights };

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

class Regression : public RuledOp {
 public:
  Regression(const std::string& rule, ErrorMeasure measure, bool weighted)
      : RuledOp(rule), measure_(measure), weighted_(weighted) {}

 private:
  std::string_view type() const override {
    return std::array{"squared_error", "absolute_error", "relative_error"}.at(static_cast<int>(measure_));
  }
  Cost cost(std::span<const TensorType> inputs) const override { return per_element(inputs[x], 3, 1); }

  void forward(Emitter& at) const override {
    const TensorType type = at.input(x).type;
    kernels::RegressionLoss kernel{.samples = type.shape[0],
                                   .width = type.elements() / type.shape[0],
                                   .type = type.dtype,
                                   .measure = measure_,
                                   .predictions = at.input(x).ref,
                                   .values = at.input(values).ref,
                                   .weights = weighted_ ? at.input(weights).ref : Ref{},
                                   .targets = at.input(targets).ref};
    if (measure_ == ErrorMeasure::relative) sum_over_parts(at, kernel);
    kernel.terms = at.temporary("errors", kernel.term_count() * size_of(DType::f32));
    kernel.dpredictions = gradient_if_needed(at, x);
    if (kernel.dpredictions) kernel.step = at.input(step).ref;
    at.emit(kernel);
    at.emit(kernels::Sum{.count = kernel.term_count(),
                         .squares = measure_ == ErrorMeasure::squared,
                         .in = kernel.terms,
                         .total = at.output(0).ref});
  }

  static void sum_over_parts(Emitter& at, kernels::RegressionLoss& kernel) {
    const View predictions = at.input(x);
    for (const Split& split : std::span(predictions.splits).subspan(1)) kernel.parts *= split.parts;
    if (kernel.parts == 1) return;
    const Elements sums = kernels::reals(DType::f64, 2 * kernel.samples);
    kernels::RegressionLoss first = kernel;
    first.only_sums = true;
    first.sums = at.temporary("sums", sums.bytes());
    at.emit(first);
    kernel.sums = sum_over_grid(at, predictions, sums, first.sums);
  }

  ErrorMeasure measure_;
  bool weighted_;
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

TensorId regression_loss(Graph& graph, const std::string& name, TensorId predictions, ErrorMeasure measure,
                         bool weighted) {
  const Factors all(graph, predictions);
  const Factors relative =
      graph.context_dimension(predictions) ? grid_in_parts(graph, predictions).with(1, "_") : all.whole_from(1);
  const std::string factors = (measure == ErrorMeasure::relative ? relative : all).text();
  const std::string rule = fmt::format("predictions[{0}] targets[b] step[_] values[{0}]{1} -> loss[]", factors,
                                       weighted ? " weights[" + factors + "]" : "");
  const TensorType row{graph.row_type(predictions).shape, DType::f32};
  std::vector<TensorId> inputs = {predictions, graph.add_feed("targets", {{}, DType::i32}), graph.step,
                                  graph.add_feed("target_values", row, {.streamed = true})};
  if (weighted) inputs.push_back(graph.add_feed("target_weights", row, {.streamed = true}));
  const TensorId loss = graph.add_node(name, std::make_shared<Regression>(rule, measure, weighted), inputs, {sum_type});
  graph.add_result(loss_result, Result::Kind::sum, loss);
  return loss;
}

}  // namespace tessera::ops
