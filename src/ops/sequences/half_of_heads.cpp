#include "../common.hpp"

namespace tessera::ops {
namespace {

class HalfOfHeads : public Op {
 public:
  HalfOfHeads(int64_t width, bool second) : width_(width), second_(second) {}

 private:
  std::string_view type() const override { return "half_of_heads"; }
  std::string rule() const override { return fmt::format("x[b,s,k*{}] -> y[b,s,k*{}]", 2 * width_, width_); }
  Cost cost(std::span<const TensorType> /*inputs*/) const override { return {}; }

  void forward(Emitter& at) const override {
    const View y = at.output(0);
    const int64_t bytes = width_ * size_of(y.type.dtype);
    at.emit(kernels::CropRows{.rows = y.type.elements() / width_,
                              .in_bytes = 2 * bytes,
                              .offset = second_ ? bytes : 0,
                              .out_bytes = bytes,
                              .in = at.input(0).ref,
                              .out = y.ref});
  }

  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(0)) return;
    const View dy = at.output_gradient(0);
    const int64_t bytes = width_ * size_of(dy.type.dtype);
    const Ref zeros = at.temporary("zeros", dy.type.bytes());
    at.emit(kernels::Zero{.bytes = dy.type.bytes(), .out = zeros});
    at.emit(kernels::JoinRows{.rows = dy.type.elements() / width_,
                              .left_bytes = bytes,
                              .right_bytes = bytes,
                              .left = second_ ? zeros : dy.ref,
                              .right = second_ ? dy.ref : zeros,
                              .out = at.input_gradient(0).ref});
  }

  int64_t width_;
  bool second_;
};

}  // namespace

TensorId half_of_heads(Graph& graph, const std::string& name, TensorId x, int64_t width, bool second) {
  const TensorType both = graph.type(x);
  return graph.add_node(name, std::make_shared<HalfOfHeads>(width, second), {x},
                        {both.with_columns(both.columns() / 2)});
}

}  // namespace tessera::ops
