#include "../common.hpp"
#include "../shape_checks.hpp"

namespace tessera::ops {
namespace {

class GroupNorm : public RuledOp {
 public:
  GroupNorm(const std::string& rule, double epsilon) : RuledOp(rule), epsilon_(static_cast<float>(epsilon)) {}

 private:
  enum Input { x, gain, bias };

  std::string_view type() const override { return "group_norm"; }
  Cost cost(std::span<const TensorType> inputs) const override { return per_element(inputs[x], 7, 12); }

  void forward(Emitter& at) const override {
    const View in = at.input(x), statistics = at.output(1);
    at.emit(kernels::GroupNorm{.shape = lines_along(in.type, 1),
                               .groups = statistics.type.shape[1],
                               .epsilon = epsilon_,
                               .x = in.ref,
                               .gain = at.input(gain).ref,
                               .bias = at.input(bias).ref,
                               .y = at.output(0).ref,
                               .statistics = statistics.ref});
  }

  // One kernel forms all three, because dx needs the same sums as dgain and dbias.
  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(x) && !at.needs_gradient(gain) && !at.needs_gradient(bias)) return;
    const View in = at.input(x), statistics = at.output(1);
    at.emit(kernels::GroupNormBackward{.shape = lines_along(in.type, 1),
                                       .groups = statistics.type.shape[1],
                                       .x = in.ref,
                                       .gain = at.input(gain).ref,
                                       .statistics = statistics.ref,
                                       .dy = at.output_gradient(0).ref,
                                       .dx = gradient_if_needed(at, x),
                                       .dgain = gradient_if_needed(at, gain),
                                       .dbias = gradient_if_needed(at, bias)});
  }

  float epsilon_;
};

}  // namespace

TensorId group_norm(Graph& graph, const std::string& name, TensorId x, TensorId gain, TensorId bias, int64_t groups,
                    double epsilon) {
  const TensorType in = graph.type(x);
  if (in.shape.at(1) % groups != 0) {
    refuse_shape("has groups = {}, but {}, and the groups must divide its {} channels", groups,
                 describe_input(graph, x), in.shape[1]);
  }
  const std::string channels = segmented('g', {in.shape.at(1) / groups});
  const std::string rule = fmt::format("x[{0}] gain[{1}] bias[{1}] -> y[{0}] statistics[b,g,_]",
                                       Factors(graph, x).whole_from(2).with(1, channels).text(), channels);
  return graph.add_node(name, std::make_shared<GroupNorm>(rule, epsilon), {x, gain, bias},
                        {in, {{in.shape[0], groups, 2}, DType::f32}});
}

}  // namespace tessera::ops
