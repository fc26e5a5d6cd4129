#include <limits>
#include <numeric>

#include "../arrays/axis_map.hpp"
#include "../context/halos.hpp"
#include "windows.hpp"

namespace tessera::ops {
namespace {

constexpr float never_largest = -std::numeric_limits<float>::infinity();

// A rank with halos pools a copy of its pixels between them.
class WindowPool : public RuledOp {
 public:
  WindowPool(const std::string& rule, Window window, bool maximum, const HaloSizes& halos)
      : RuledOp(rule), window_(std::move(window)), maximum_(maximum), halos_(halos) {}

 private:
  std::string_view type() const override { return maximum_ ? "max_pool" : "avg_pool"; }
  Cost cost(std::span<const TensorType> inputs) const override {
    const auto taps = static_cast<double>(element_count(window_.kernel));
    return per_element(window_result(inputs[0], inputs[0].shape[1], window_), taps, taps);
  }

  void forward(Emitter& at) const override {
    at.emit(kernels::Pooling{
        .shape = shape(at), .maximum = maximum_, .x = halos(at).extend(at.input(0).ref), .y = at.output(0).ref});
  }

  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(0)) return;
    const Halos own = halos(at);
    const Ref dx = at.input_gradient(0).ref,
              extended = halos_.empty() ? dx : own.buffer("extended", own.extended_length());
    at.emit(kernels::PoolingBackward{.shape = shape(at),
                                     .maximum = maximum_,
                                     .x = maximum_ ? own.extend(at.input(0).ref) : Ref{},
                                     .y = maximum_ ? at.output(0).ref : Ref{},
                                     .dy = at.output_gradient(0).ref,
                                     .dx = extended});
    if (!halos_.empty()) own.add(own.send_back(extended, at.input(0).type.shape[halos_.dimension], dx), dx);
  }

  Halos halos(Emitter& at) const { return {at, at.input(0), halos_, maximum_ ? never_largest : 0}; }
  kernels::WindowShape shape(const Emitter& at) const {
    TensorType x = at.input(0).type;
    Window window = window_;
    x.shape[halos_.dimension] += halos_.before + halos_.after;
    if (!halos_.empty()) window.padding[halos_.dimension - 2] = 0;
    return window_shape(x, x.shape[1], window);
  }

  Window window_;
  bool maximum_;
  HaloSizes halos_;
};

TensorId plain_pool(Graph& graph, const std::string& name, TensorId x, const Window& window, bool maximum) {
  const TensorType in = graph.type(x), out = window_result(in, in.shape[1], window);
  const std::optional<HaloSizes> halos = halos_of_window(graph, x, in.shape, out.shape, window);
  const std::string rule = fmt::format("x[{}] -> y[{}]", window_factors(graph, x, in, halos).text(),
                                       window_factors(graph, x, out, halos).text());
  return graph.add_node(name, std::make_shared<WindowPool>(rule, window, maximum, halos.value_or(HaloSizes{})), {x},
                        {out});
}

struct PooledAxis : kernels::WindowAxis {
  int64_t windows = 0;

  int64_t start(int64_t window) const { return window * stride - padding; }
  // How far the last window reaches past the padding.
  int64_t overhang() const { return std::max<int64_t>(start(windows - 1) + reach() - size - padding, 0); }
};

std::vector<PooledAxis> pooled_axes(const Graph& graph, TensorId x, const Window& window, bool ceil_mode) {
  require_window_fits(graph, x, window, ceil_mode);
  std::vector<PooledAxis> axes;
  for (size_t i = 0; i < window.kernel.size(); ++i) {
    PooledAxis& axis = axes.emplace_back(PooledAxis{axis_of(window, i, graph.type(x).shape[2 + i])});
    // Otherwise a window could hold nothing but padding.
    if (2 * axis.padding > axis.kernel) {
      refuse_shape("has padding of {}, which is more than half of its kernel of {}", describe(window.padding),
                   describe(window.kernel));
    }
    axis.windows = (axis.size + 2 * axis.padding - axis.reach() + (ceil_mode ? axis.stride - 1 : 0)) / axis.stride + 1;
    if (axis.start(axis.windows - 1) >= axis.size) --axis.windows;
  }
  return axes;
}

// For windows that the kernels cannot place: `maps` lay the pixels of each side by side.
TensorId max_of_gathered(Graph& graph, const std::string& name, TensorId x, std::span<const AxisMap> maps,
                         const Shape& taps) {
  return plain_pool(graph, name, map_axes(graph, step_name(name, "windows"), "gather", x, maps),
                    {taps, taps, Shape(taps.size())}, true);
}

Range adaptive_window(int64_t size, int64_t windows, int64_t index) {
  return {index * size / windows, ceil_divide((index + 1) * size, windows)};
}

// Nothing unless each of the sizes divides its axis.
std::optional<Window> even_window(const Graph& graph, TensorId x, const Shape& sizes) {
  require_image(graph, x, sizes.size());
  Shape kernel;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const int64_t size = graph.type(x).shape[2 + i];
    if (size % sizes[i] != 0) return std::nullopt;
    kernel.push_back(size / sizes[i]);
  }
  return Window{kernel, kernel, Shape(kernel.size())};
}

}  // namespace

TensorId max_pool(Graph& graph, const std::string& name, TensorId x, const Window& window, bool ceil_mode) {
  const std::vector<PooledAxis> axes = pooled_axes(graph, x, window, ceil_mode);
  if (std::ranges::max(window.dilation) == 1) {
    Shape sides;
    for (const PooledAxis& axis : axes) sides.insert(sides.begin(), {0, axis.overhang()});
    if (std::ranges::max(sides) > 0)
      x = pad(graph, step_name(name, "padded"), x, sides, PaddingMode::zeros, never_largest);
    return plain_pool(graph, name, x, window, true);
  }
  std::vector<AxisMap> maps;
  for (const PooledAxis& axis : axes) {
    const auto terms = [=](int64_t output, const AxisMap::AddTerm& add) {
      const int64_t source = axis.start(output / axis.kernel) + output % axis.kernel * axis.dilation;
      if (source >= 0 && source < axis.size) add(source, 1);
    };
    maps.push_back({2 + maps.size(), axis.windows * axis.kernel, terms, never_largest});
  }
  return max_of_gathered(graph, name, x, maps, window.kernel);
}

TensorId avg_pool(Graph& graph, const std::string& name, TensorId x, const Window& window, bool ceil_mode,
                  bool counts_padding) {
  const std::vector<PooledAxis> axes = pooled_axes(graph, x, window, ceil_mode);
  const auto has_one_divisor = [&](const PooledAxis& axis) {
    return axis.overhang() == 0 && (counts_padding || axis.padding == 0);
  };
  if (std::ranges::all_of(axes, has_one_divisor)) return plain_pool(graph, name, x, window, false);
  std::vector<AxisMap> maps;
  for (const PooledAxis& axis : axes) {
    const auto terms = [=](int64_t output, const AxisMap::AddTerm& add) {
      const Range padded =
          intersect({axis.start(output), axis.start(output) + axis.kernel}, {-axis.padding, axis.size + axis.padding});
      const Range inside = intersect(padded, {0, axis.size});
      for (int64_t source = inside.begin; source < inside.end; ++source)
        add(source, 1 / static_cast<double>((counts_padding ? padded : inside).size()));
    };
    maps.push_back({2 + maps.size(), axis.windows, terms});
  }
  return map_axes(graph, name, "avg_pool", x, maps);
}

TensorId adaptive_max_pool(Graph& graph, const std::string& name, TensorId x, const Shape& sizes) {
  if (const auto window = even_window(graph, x, sizes)) return plain_pool(graph, name, x, *window, true);
  std::vector<AxisMap> maps;
  Shape taps;
  for (const int64_t windows : sizes) {
    const int64_t size = graph.type(x).shape[2 + maps.size()];
    const int64_t most = taps.emplace_back(ceil_divide(size, windows) + (size % windows != 0 ? 1 : 0));
    // A shorter window repeats its last pixel.
    const auto terms = [=](int64_t output, const AxisMap::AddTerm& add) {
      const Range window = adaptive_window(size, windows, output / most);
      add(std::min(window.begin + output % most, window.end - 1), 1);
    };
    maps.push_back({2 + maps.size(), windows * most, terms});
  }
  return max_of_gathered(graph, name, x, maps, taps);
}

TensorId adaptive_avg_pool(Graph& graph, const std::string& name, TensorId x, const Shape& sizes) {
  const auto window = even_window(graph, x, sizes);
  if (std::ranges::max(sizes) == 1) {
    Shape dims(sizes.size());
    std::iota(dims.begin(), dims.end(), 2);
    return reduce(graph, name, x, dims, Reduction::mean, true);
  }
  if (window) return plain_pool(graph, name, x, *window, false);
  std::vector<AxisMap> maps;
  for (const int64_t windows : sizes) {
    const auto terms = [=, size = graph.type(x).shape[2 + maps.size()]](int64_t output, const AxisMap::AddTerm& add) {
      const Range own = adaptive_window(size, windows, output);
      for (int64_t source = own.begin; source < own.end; ++source) add(source, 1 / static_cast<double>(own.size()));
    };
    maps.push_back({2 + maps.size(), windows, terms});
  }
  return map_axes(graph, name, "avg_pool", x, maps);
}

}  // namespace tessera::ops
