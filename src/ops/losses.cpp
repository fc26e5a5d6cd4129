#include "common.hpp"
#include "tessera/ops/network_ops.hpp"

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
    const Ref dx = gradient_if_needed(at, x), totals = at.output(0).ref;
    at.emit(kernels::SoftmaxCrossEntropy{.shape = shape,
                                         .logits = at.input(x).ref,
                                         .targets = at.input(targets).ref,
                                         .losses = losses,
                                         .hits = hits,
                                         .step = dx ? at.input(step).ref : Ref{},
                                         .dlogits = dx});
    at.emit(kernels::Sum{.count = shape.lines(), .in = losses, .total = totals});
    at.emit(kernels::Sum{.count = shape.lines(), .in = hits, .total = totals.advanced(offsetof(StepTotals, correct))});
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

// The result is StepTotals' loss and correct.
TensorId add_loss(Graph& graph, const std::string& name, std::shared_ptr<const Op> op, std::vector<TensorId> inputs) {
  const TensorId loss = graph.add_node(name, std::move(op), std::move(inputs), {{{2}, DType::f64}});
  graph.tensors[loss].role = Role::loss;
  return loss;
}

}  // namespace

TensorId cross_entropy(Graph& graph, const std::string& name, TensorId logits) {
  const Factors factors(graph, logits);
  const std::string rule =
      fmt::format("logits[{}] targets[{}] step[_] -> loss[_]", factors.with(1, "_").text(), factors.without(1).text());
  return add_loss(graph, name, std::make_shared<CrossEntropy>(rule), {logits, graph.feeds.targets, graph.feeds.step});
}

TensorId squared_error(Graph& graph, const std::string& name, TensorId predictions) {
  const std::string rule =
      fmt::format("predictions[{0}] targets[b] step[_] values[{0}] -> loss[_]", Factors(graph, predictions).text());
  return add_loss(graph, name, std::make_shared<SquaredError>(rule),
                  {predictions, graph.feeds.targets, graph.feeds.step, graph.feeds.target_values});
}

}  // namespace tessera::ops
