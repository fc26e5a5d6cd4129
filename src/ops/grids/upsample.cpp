#include <algorithm>
#include <cmath>

#include "../arrays/axis_map.hpp"
#include "../common.hpp"
#include "../shape_checks.hpp"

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

// Positions are rounded to fp32 as PyTorch's are, since the nearest pixel may depend on that.
AxisMap interpolated_axis(const Interpolation& how, size_t axis, int64_t size) {
  using enum Interpolation::Mode;
  const bool scaled = how.sizes.empty();
  const int64_t length = scaled ? static_cast<int64_t>(static_cast<double>(size) * how.scales[axis]) : how.sizes[axis];
  if (length < 1) refuse_shape("has a scale of {}, which leaves nothing of an axis of {}", how.scales[axis], size);
  float step =
      scaled ? static_cast<float>(1 / how.scales[axis]) : static_cast<float>(size) / static_cast<float>(length);
  if (how.align_corners) step = length > 1 ? static_cast<float>(size - 1) / static_cast<float>(length - 1) : 0;
  if (how.mode != nearest_exact && length == size) step = 1;
  if (how.mode == nearest && length == 2 * size) step = 0.5F;
  const auto terms = [=](int64_t output, const AxisMap::AddTerm& add) {
    const bool centred = how.mode != nearest && !how.align_corners;
    float place = step * (static_cast<float>(output) + (centred ? 0.5F : 0));
    if (centred && how.mode == linear) place = std::max(place - 0.5F, 0.0F);
    const int64_t source = std::min(static_cast<int64_t>(place), size - 1);
    const float beyond = how.mode == linear && source + 1 < size ? place - static_cast<float>(source) : 0;
    add(source, 1 - beyond);
    if (beyond > 0) add(source + 1, beyond);
  };
  return {2 + axis, length, terms};
}

}  // namespace

TensorId upsample(Graph& graph, const std::string& name, TensorId x, const Interpolation& interpolation) {
  const std::vector<double>& scales = interpolation.scales;
  const size_t axes = std::max(scales.size(), interpolation.sizes.size());
  require_image(graph, x, axes);
  TensorType y = graph.type(x);
  if (interpolation.mode == Interpolation::Mode::nearest &&
      scales == std::vector(2, std::round(scales.empty() ? 0 : scales[0]))) {
    const auto scale = static_cast<int64_t>(scales[0]);
    for (const size_t side : {2, 3}) y.shape.at(side) = checked_multiply(y.shape.at(side), scale);
    return graph.add_node(name, std::make_shared<Upsample>(scale), {x}, {y});
  }
  // The last axis is the slowest to map, so it goes first, while the image is small.
  std::vector<AxisMap> maps;
  for (size_t axis = axes; axis-- > 0;) maps.push_back(interpolated_axis(interpolation, axis, y.shape[2 + axis]));
  return map_axes(graph, name, "upsample", x, maps);
}

}  // namespace tessera::ops
