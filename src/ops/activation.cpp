#include "common.hpp"

namespace tessera::ops {
namespace {

// Lowering lets the result overwrite the input whenever nothing else reads that, so `in_place` only changes the report.
class Activation : public RuledOp {
 public:
  Activation(const std::string& rule, ActivationFunction function, bool in_place)
      : RuledOp(rule), function_(function), in_place_(in_place) {}

 private:
  std::string_view type() const override { return function_name(function_); }
  Cost cost(std::span<const TensorType> inputs) const override {
    if (slope_follows_from_output(function_)) return per_element(inputs[0], 1, 1);
    return function_ == ActivationFunction::silu ? per_element(inputs[0], 4, 8) : per_element(inputs[0], 8, 14);
  }
  Accounting accounting() const override { return {.in_place = in_place_}; }

  void forward(Emitter& at) const override {
    const View x = at.input(0);
    at.emit(kernels::Activate{
        .function = function_, .count = x.type.elements(), .type = x.type.dtype, .x = x.ref, .y = at.output(0).ref});
  }

  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(0)) return;
    const View saved = slope_follows_from_output(function_) ? at.output(0) : at.input(0);
    at.emit(kernels::ActivateBackward{.function = function_,
                                      .count = saved.type.elements(),
                                      .type = saved.type.dtype,
                                      .saved = saved.ref,
                                      .dy = at.output_gradient(0).ref,
                                      .dx = at.input_gradient(0).ref});
  }

  ActivationFunction function_;
  bool in_place_;
};

}  // namespace

TensorId activation(Graph& graph, const std::string& name, TensorId x, ActivationFunction function, bool in_place) {
  return graph.add_node(name, std::make_shared<Activation>(elementwise_rule(Factors(graph, x)), function, in_place),
                        {x}, {graph.type(x)});
}

}  // namespace tessera::ops
