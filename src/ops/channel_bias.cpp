#include "common.hpp"

namespace tessera::ops {
namespace {

// Apart from the convolution for the same reason as a linear layer's bias.
class ChannelBias : public RuledOp {
 public:
  using RuledOp::RuledOp;

 private:
  std::string_view type() const override { return "channel_bias"; }
  Cost cost(std::span<const TensorType> inputs) const override { return per_element(inputs[0], 1, 1); }

  void forward(Emitter& at) const override {
    const View x = at.input(0);
    at.emit(kernels::AddChannels{lines_along(x.type, 1), x.ref, at.input(1).ref, at.output(0).ref});
  }

  void input_gradient(Emitter& at) const override {
    if (at.needs_gradient(0)) at.alias(at.input_gradient(0), at.output_gradient(0));
  }

  void weight_gradient(Emitter& at) const override {
    if (!at.needs_gradient(1)) return;
    const View dy = at.output_gradient(0);
    at.emit(kernels::ChannelSum{lines_along(dy.type, 1), dy.ref, at.input_gradient(1).ref});
  }
};

}  // namespace

TensorId channel_bias(Graph& graph, const std::string& name, TensorId x, TensorId bias) {
  const Factors factors(graph, x);
  const std::string rule = fmt::format("x[{0}] bias[{1}] -> y[{0}]", factors.text(), factors.letter(1));
  return graph.add_node(name, std::make_shared<ChannelBias>(rule), {x, bias}, {graph.type(x)});
}

}  // namespace tessera::ops
