#include "common.hpp"
#include "shape_checks.hpp"

namespace tessera::ops {
namespace {

class Upsample : public Op {
 public:
  explicit Upsample(int64_t scale) : scale_(scale) {}

 private:
  std::string_view type() const override { return "upsample"; }
  std::string rule() const override { return fmt::format("x[b,c,h,w] -> y[b,c,h*{0},w*{0}]", scale_); }
  Cost cost(std::span<const TensorType> inputs) const override {
    return per_element(inputs[0], 0, static_cast<double>(scale_ * scale_));
  }

  void forward(Emitter& at) const override { resize(at, false, at.input(0).ref, at.output(0).ref); }
  void input_gradient(Emitter& at) const override {
    if (at.needs_gradient(0)) resize(at, true, at.output_gradient(0).ref, at.input_gradient(0).ref);
  }

  // All the planes are one tall image.
  void resize(Emitter& at, bool backward, Ref in, Ref out) const {
    const TensorType x = at.input(0).type;
    at.emit(kernels::Upsample{.rows = x.rows(),
                              .columns = x.columns(),
                              .scale = scale_,
                              .backward = backward,
                              .type = x.dtype,
                              .in = in,
                              .out = out});
  }

  int64_t scale_;
};

}  // namespace

TensorId upsample(Graph& graph, const std::string& name, TensorId x, int64_t scale) {
  require_image(graph, x);
  TensorType y = graph.type(x);
  for (const size_t side : {2, 3}) y.shape.at(side) = checked_multiply(y.shape.at(side), scale);
  return graph.add_node(name, std::make_shared<Upsample>(scale), {x}, {y});
}

}  // namespace tessera::ops
