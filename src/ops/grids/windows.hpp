#pragma once

#include <algorithm>

#include "../shape_checks.hpp"
#include "tessera/ops/grids.hpp"

namespace tessera::ops {

inline void require_window(const Graph& graph, TensorId x, const Window& window) {
  const size_t axes = window.kernel.size();
  const auto valid = [&](const Shape& list, int64_t least) {
    return list.size() == axes && std::ranges::min(list) >= least;
  };
  if (axes < 1 || axes > 3 || !valid(window.kernel, 1) || !valid(window.stride, 1) || !valid(window.padding, 0) ||
      !valid(window.dilation, 1)) {
    refuse_shape("has a kernel of {}, a stride of {} and padding of {}, which make no window of one to three axes",
                 describe(window.kernel), describe(window.stride), describe(window.padding));
  }
  require_image(graph, x, axes);
}

inline kernels::WindowAxis axis_of(const Window& window, size_t axis, int64_t size) {
  return {size, window.kernel[axis], window.stride[axis], window.padding[axis], window.dilation[axis]};
}

// With `ceil_mode`, it may stick out by less than its stride.
inline void require_window_fits(const Graph& graph, TensorId x, const Window& window, bool ceil_mode = false) {
  require_window(graph, x, window);
  const size_t axes = window.kernel.size();
  Shape padded, reach;
  bool fits = true;
  for (size_t i = 0; i < axes; ++i) {
    const kernels::WindowAxis axis = axis_of(window, i, graph.type(x).shape[2 + i]);
    padded.push_back(axis.size + 2 * axis.padding);
    reach.push_back(axis.reach());
    fits = fits && reach.back() <= padded.back() + (ceil_mode ? axis.stride - 1 : 0);
  }
  if (fits) return;
  constexpr std::array names{"length", "height and width", "depth, height and width"};
  refuse_shape("has a kernel of {}{}, but {}, whose {} with any padding {} only {}", describe(window.kernel),
               reach == window.kernel ? "" : ", dilated to " + describe(reach), describe_input(graph, x),
               names[axes - 1], axes == 1 ? "is" : "are", describe(padded));
}

inline kernels::WindowShape window_shape(const TensorType& x, int64_t out_channels, const Window& window) {
  kernels::WindowShape shape{
      .samples = x.shape.at(0), .channels = x.shape.at(1), .out_channels = out_channels, .type = x.dtype};
  const std::span axes = std::span(shape.axes).last(window.kernel.size());
  for (size_t i = 0; i < axes.size(); ++i) axes[i] = axis_of(window, i, x.shape.at(2 + i));
  return shape;
}

inline TensorType window_result(const TensorType& x, int64_t out_channels, const Window& window) {
  const kernels::WindowShape shape = window_shape(x, out_channels, window);
  TensorType y{{shape.samples, out_channels}, x.dtype};
  for (const kernels::WindowAxis& axis : std::span(shape.axes).last(window.kernel.size()))
    y.shape.push_back(axis.out());
  return y;
}

// For a rule: those of a window's weights.
inline std::string whole_axes(const Window& window) { return std::string(",_,_,_", 2 * window.kernel.size()); }

}  // namespace tessera::ops
