#include "common.hpp"

namespace tessera::ops {
namespace {

class Norm : public RuledOp {
 public:
  Norm(const std::string& rule, bool centred, double epsilon, double gain_offset)
      : RuledOp(rule),
        centred_(centred),
        epsilon_(static_cast<float>(epsilon)),
        gain_offset_(static_cast<float>(gain_offset)) {}

 private:
  enum Input { x, gain, bias };

  std::string_view type() const override { return centred_ ? "layer_norm" : "rms_norm"; }
  Cost cost(std::span<const TensorType> inputs) const override {
    return centred_ ? per_element(inputs[x], 7, 12) : per_element(inputs[x], 4, 9);
  }

  void forward(Emitter& at) const override {
    const View y = at.output(0);
    at.emit(kernels::Norm{.rows = y.type.elements() / width(at),
                          .width = width(at),
                          .centred = centred_,
                          .epsilon = epsilon_,
                          .type = y.type.dtype,
                          .x = wide_input(at),
                          .gain = at.input(gain).ref,
                          .bias = centred_ ? at.input(bias).ref : Ref{},
                          .y = y.ref,
                          .statistics = at.output(1).ref,
                          .gain_offset = gain_offset_});
  }

  // The gain's gradient is nearly free in this pass, so putting it off would only hold on to memory.
  void input_gradient(Emitter& at) const override {
    const Ref dx = gradient_if_needed(at, x), dgain = gradient_if_needed(at, gain);
    const Ref dbias = centred_ ? gradient_if_needed(at, bias) : Ref{};
    if (!dx && !dgain && !dbias) return;
    const View dy = at.output_gradient(0);
    const int64_t count = dy.type.elements();
    const DType type = at.input(x).type.dtype;
    const Ref wide_dx = dx && type != DType::f32 ? at.temporary("wide_gradient", count * size_of(DType::f32)) : dx;
    at.emit(kernels::NormBackward{.rows = count / width(at),
                                  .width = width(at),
                                  .centred = centred_,
                                  .type = dy.type.dtype,
                                  .x = wide_input(at),
                                  .gain = at.input(gain).ref,
                                  .statistics = at.output(1).ref,
                                  .dy = dy.ref,
                                  .dx = wide_dx,
                                  .dgain = dgain,
                                  .dbias = dbias,
                                  .gain_offset = gain_offset_});
    if (wide_dx != dx)
      at.emit(kernels::Convert{.count = count, .in_type = DType::f32, .out_type = type, .in = wide_dx, .out = dx});
  }

  static int64_t width(const Emitter& at) { return at.input(gain).type.elements(); }

  // The kernels read fp32, as a residual stream is. A network's activations may be bf16.
  static Ref wide_input(Emitter& at) {
    const View in = at.input(x);
    if (in.type.dtype == DType::f32) return in.ref;
    const Ref wide = at.temporary("wide", in.type.elements() * size_of(DType::f32));
    at.emit(kernels::Convert{
        .count = in.type.elements(), .in_type = in.type.dtype, .out_type = DType::f32, .in = in.ref, .out = wide});
    return wide;
  }

  bool centred_;
  float epsilon_, gain_offset_;
};

// With a bias among its inputs, it is centred.
TensorId add_norm(Graph& graph, const std::string& name, const std::vector<TensorId>& inputs, double epsilon,
                  DType result, double gain_offset = 0) {
  const bool centred = inputs.size() == 3;
  const TensorType wide{graph.type(inputs[0]).shape, DType::f32};
  const int64_t width = graph.type(inputs[1]).elements(), runs = wide.columns() / width;
  const auto each_run = [&](int64_t size) {
    return Factors(graph, inputs[0]).with_last(runs > 1 ? segmented('k', {size}) : "_").text();
  };
  const std::string rule = fmt::format("x[{0}] gain[_] {1}-> y[{0}] statistics[{2}]", each_run(width),
                                       centred ? "bias[_] " : "", each_run(2));
  return graph.add_node(name, std::make_shared<Norm>(rule, centred, epsilon, gain_offset), inputs,
                        {{wide.shape, result}, wide.with_columns(2 * runs)});
}

}  // namespace

TensorId layer_norm(Graph& graph, const std::string& name, TensorId x, TensorId gain, TensorId bias, double epsilon,
                    DType result) {
  return add_norm(graph, name, {x, gain, bias}, epsilon, result);
}

TensorId rms_norm(Graph& graph, const std::string& name, TensorId x, TensorId gain, double epsilon, DType result,
                  double gain_offset) {
  return add_norm(graph, name, {x, gain}, epsilon, result, gain_offset);
}

}  // namespace tessera::ops
