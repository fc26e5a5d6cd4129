// Few modes are kept, so the Fourier transforms are real products with fixed tables, an axis at a time.
#include <cmath>
#include <numbers>

#include "../context/parts.hpp"
#include "../shape_checks.hpp"

namespace tessera::ops {
namespace {

struct FourierAxis {
  int64_t size = 0, modes = 0;
  Range kept;             // The modes that the grid has.
  int64_t frequency = 0;  // Of the first of those.
  int64_t parts = 1;      // Context ranks, each with its columns of the table.
};

// From real grids to spectra [2, modes...], or its transpose, which is the way back. Each is the other's gradient.
//
// The last axis goes first, and gives rows of [2, modes]. Then each table takes an axis, with the 2 after it, to
// [2, modes], which leaves the 2 beside the next axis.
class Fourier : public RuledOp {
 public:
  Fourier(const std::string& rule, std::vector<FourierAxis> axes, bool to_grid)
      : RuledOp(rule), axes_(std::move(axes)), to_grid_(to_grid) {}

 private:
  std::string_view type() const override { return to_grid_ ? "from_spectrum" : "to_spectrum"; }
  Cost cost(std::span<const TensorType> inputs) const override {
    double operations = 0;
    for (const kernels::BatchedMatmul& step : steps(inputs[0], false)) operations += step.work().matmul_operations;
    for (const FourierAxis& axis : axes_) operations *= static_cast<double>(axis.parts);
    return {operations, operations};
  }

  void forward(Emitter& at) const override { transform(at, at.input(0), at.output(0).ref, to_grid_); }
  void input_gradient(Emitter& at) const override {
    if (at.needs_gradient(0)) transform(at, at.output_gradient(0), at.input_gradient(0).ref, !to_grid_);
  }

  // By axis, without operands.
  std::vector<kernels::BatchedMatmul> steps(const TensorType& x, bool to_grid) const {
    std::vector<kernels::BatchedMatmul> all;
    int64_t outer = x.shape[0] * x.shape[1], inner = 1;
    for (const FourierAxis& axis : axes_) inner *= axis.modes;
    for (const FourierAxis& axis : axes_) {
      const bool last = &axis == &axes_.back();
      int64_t from = axis.size / axis.parts * (last ? 1 : 2), to = 2 * axis.modes;
      if (to_grid) std::swap(from, to);
      inner /= axis.modes;
      all.push_back(last ? kernels::BatchedMatmul{1, outer, to, from, false, !to_grid, false, DType::f32}
                         : kernels::BatchedMatmul{outer, to, inner, from, to_grid, false, true, DType::f32});
      outer *= axis.size / axis.parts;
    }
    return all;
  }

  void transform(Emitter& at, const View& in, Ref out, bool to_grid) const {
    std::vector<kernels::BatchedMatmul> all = steps(in.type, to_grid);
    Ref values = in.ref;
    for (size_t done = 0; done < all.size(); ++done) {
      const size_t axis = to_grid ? done : all.size() - 1 - done;
      kernels::BatchedMatmul& step = all[axis];
      step.a = at.input(static_cast<int>(1 + axis)).ref;
      step.b = values;
      if (!step.shares_a) std::swap(step.a, step.b);
      const int64_t bytes = step.batch * step.m * step.n * size_of(DType::f32);
      values = step.c = done + 1 == all.size() ? out : at.temporary("transformed", bytes);
      at.emit(step);
    }
  }

  std::vector<FourierAxis> axes_;
  bool to_grid_;
};

// Its rows are [2, modes]. Its columns are the grid's points, each with two parts unless the axis is the last.
TensorId fourier_table(Graph& graph, const std::string& name, const FourierAxis& axis, bool last, bool to_grid) {
  const int64_t parts = last ? 1 : 2, columns = parts * axis.size;
  return table(graph, name, {{2 * axis.modes, columns}, DType::f32}, [=](int64_t index) -> double {
    const int64_t row = index / columns, mode = row % axis.modes, point = index % columns / parts;
    if (mode < axis.kept.begin || mode >= axis.kept.end) return 0;
    const int64_t frequency = axis.frequency + mode - axis.kept.begin;
    const auto size = static_cast<double>(axis.size);
    const double angle = 2 * std::numbers::pi * static_cast<double>(frequency * point % axis.size) / size;
    // On the last axis a mode also stands for its mirror image, unless it is its own.
    const double scale = !to_grid ? 1 / size : last && 2 * frequency % axis.size != 0 ? 2 : 1;
    const int64_t turn = index % parts - row / axis.modes;
    return scale * (turn == 0 ? std::cos(angle) : static_cast<double>(turn) * std::sin(angle));
  });
}

TensorId fourier(Graph& graph, const std::string& name, TensorId x, const std::vector<FourierAxis>& axes,
                 bool to_grid) {
  std::vector<TensorId> inputs{x};
  Shape grid{graph.samples(), graph.type(x).shape[1]}, spectrum{grid[0], grid[1], 2, 1};
  std::string grid_factors = "b,c", tables;
  for (const FourierAxis& axis : axes) {
    const std::string own = fmt::format("table{}", inputs.size());
    inputs.push_back(fourier_table(graph, step_name(name, own), axis, &axis == &axes.back(), to_grid));
    const auto along = [&](int64_t size) { return axis.parts > 1 ? in_parts(graph, size) : "_"; };
    tables += fmt::format("{}[_,{}] ", own, along(graph.type(inputs.back()).columns()));
    grid_factors += "," + along(axis.size);
    grid.push_back(axis.size);
    spectrum.back() *= axis.modes;
  }
  const std::string rule =
      fmt::format("x[{}] {}-> y[{}]", to_grid ? "b,c,_,_" : grid_factors, tables, to_grid ? grid_factors : "b,c,_,_");
  return graph.add_node(name, std::make_shared<Fourier>(rule, axes, to_grid), inputs,
                        {{to_grid ? grid : spectrum, DType::f32}});
}

class MixModes : public Op {
  using Result = kernels::MixModes::Result;
  enum Input { x, weight };

  std::string_view type() const override { return "mix_modes"; }
  std::string rule() const override { return "x[b,i,_,m] w[i,o,m,_] -> y[b,o,_,m]"; }
  Cost cost(std::span<const TensorType> inputs) const override {
    const auto each = static_cast<double>(4 * inputs[x].shape[0]);
    return per_element(inputs[weight], each, 2 * each);
  }

  void forward(Emitter& at) const override {
    mix(at, Result::y, at.input(x).ref, at.input(weight).ref, at.output(0).ref);
  }
  void input_gradient(Emitter& at) const override {
    if (at.needs_gradient(x))
      mix(at, Result::x, at.input_gradient(x).ref, at.input(weight).ref, at.output_gradient(0).ref);
  }
  void weight_gradient(Emitter& at) const override {
    if (at.needs_gradient(weight))
      mix(at, Result::weight, at.input(x).ref, at.input_gradient(weight).ref, at.output_gradient(0).ref);
  }

  static void mix(Emitter& at, Result result, Ref spectra, Ref weights, Ref mixed) {
    const Shape sizes = at.input(weight).type.shape;
    at.emit(
        kernels::MixModes{at.input(x).type.shape[0], sizes[0], sizes[1], sizes[2], result, spectra, weights, mixed});
  }
};

std::vector<FourierAxis> fourier_axes(const Graph& graph, TensorId x, const FourierModes& modes) {
  const size_t count = modes.counts.size();
  require_image(graph, x, count);
  if (!modes.lowest.empty() && modes.lowest.size() != count - 1)
    refuse_shape("has lowest_modes = {}, but needs one for each axis but the last", describe(modes.lowest));
  std::vector<FourierAxis> axes;
  for (size_t i = 0; i < count; ++i) {
    const bool last = i + 1 == count;
    const int64_t size = graph.type(x).shape[2 + i], all = modes.counts[i];
    const int64_t kept = std::min(all, last ? size / 2 + 1 : size), first = last ? 0 : (all - kept) / 2;
    if (kept < all && !modes.lowest.empty())
      refuse_shape("has lowest_modes, so its {} modes must fit the grid, but {}", all, describe_input(graph, x));
    axes.push_back({size, all, {first, first + kept}, last ? 0 : modes.lowest.empty() ? -(kept / 2) : modes.lowest[i]});
    if (graph.context_dimension(x) == 2 + i) axes.back().parts = graph.context.parts;
  }
  return axes;
}

}  // namespace

TensorId spectral_convolution(Graph& graph, const std::string& name, TensorId x, TensorId weight,
                              const FourierModes& modes) {
  std::vector<FourierAxis> axes = fourier_axes(graph, x, modes);
  const DType type = graph.type(x).dtype;
  // Tables in bf16 would leak each mode into the others.
  if (type != DType::f32) x = cast(graph, step_name(name, "wide"), x, DType::f32);
  x = fourier(graph, step_name(name, "spectrum"), x, axes, false);
  TensorType mixed = graph.type(x);
  mixed.shape[1] = graph.type(weight).shape.at(1);
  x = graph.add_node(step_name(name, "mixed"), std::make_shared<MixModes>(), {x, weight}, {mixed});
  for (FourierAxis& axis : std::span(axes).first(axes.size() - 1))
    axis.frequency -= modes.odd_shift ? axis.size % 2 : 0;
  if (type == DType::f32) return fourier(graph, name, x, axes, true);
  return cast(graph, name, fourier(graph, step_name(name, "grid"), x, axes, true), type);
}

}  // namespace tessera::ops
