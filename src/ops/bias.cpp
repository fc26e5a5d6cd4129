#include "common.hpp"

namespace tessera::ops {
namespace {

// Adds a parameter that runs along some dimensions of x: a bias to each token or channel, or the start of a
// table of positions to each sample. A bias is an op of its own because, fused into a matmul or convolution whose
// result is a partial sum, it would be added once for each rank.
class Bias : public RuledOp {
 public:
  Bias(const std::string& rule, std::string_view type, Range dimensions)
      : RuledOp(rule), type_(type), dimensions_(dimensions) {}

 private:
  std::string_view type() const override { return type_; }
  Cost cost(std::span<const TensorType> inputs) const override { return per_element(inputs[0], 1, 1); }

  void forward(Emitter& at) const override {
    const View x = at.input(0);
    at.emit(
        kernels::AddChannels{.shape = lines(x.type), .in = x.ref, .bias = at.input(1).ref, .out = at.output(0).ref});
  }

  void input_gradient(Emitter& at) const override {
    if (at.needs_gradient(0)) at.alias(at.input_gradient(0), at.output_gradient(0));
  }

  void weight_gradient(Emitter& at) const override {
    if (!at.needs_gradient(1)) return;
    const View dy = at.output_gradient(0);
    at.emit(kernels::ChannelSum{.shape = lines(dy.type), .in = dy.ref, .sums = at.input_gradient(1).ref});
  }

  kernels::LineShape lines(const TensorType& x) const {
    const int64_t outer = element_count(Shape(x.shape.begin(), x.shape.begin() + dimensions_.begin));
    const int64_t inner = element_count(Shape(x.shape.begin() + dimensions_.end, x.shape.end()));
    return {outer, x.elements() / outer / inner, inner, x.dtype};
  }

  std::string_view type_;
  Range dimensions_;
};

}  // namespace

TensorId bias(Graph& graph, const std::string& name, TensorId x, TensorId bias, const Segments& segments) {
  const Factors factors(graph, x);
  const std::string features = segmented(factors.last_letter(), segments);
  const std::string rule = fmt::format("x[{0}] bias[{1}] -> y[{0}]", factors.with_last(features).text(), features);
  const int64_t rank = std::ssize(graph.type(x).shape);
  return graph.add_node(name, std::make_shared<Bias>(rule, "bias", Range{rank - 1, rank}), {x, bias}, {graph.type(x)});
}

TensorId channel_bias(Graph& graph, const std::string& name, TensorId x, TensorId bias) {
  const Factors factors(graph, x);
  const std::string rule = fmt::format("x[{0}] bias[{1}] -> y[{0}]", factors.text(), factors.letter(1));
  return graph.add_node(name, std::make_shared<Bias>(rule, "channel_bias", Range{1, 2}), {x, bias}, {graph.type(x)});
}

TensorId add_positions(Graph& graph, const std::string& name, TensorId x, TensorId table) {
  const auto op = std::make_shared<Bias>("x[b,_,c] table[_,c] -> y[b,_,c]", "add_positions", Range{1, 3});
  return graph.add_node(name, op, {x, table}, {graph.type(x)});
}

}  // namespace tessera::ops
