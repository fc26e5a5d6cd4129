#pragma once

#include <array>
#include <functional>
#include <vector>

#include "tessera/kernels/description.hpp"

// The shapes that several families of kernels share.
namespace tessera::kernels {

// A tensor as [outer, length, inner]. A line runs along the middle dimension, so its elements are `inner` apart.
struct LineShape {
  int64_t outer = 0, length = 0, inner = 0;
  DType type{};

  TESSERA_SHARED int64_t lines() const { return outer * inner; }
  TESSERA_SHARED int64_t elements() const { return lines() * length; }
  TESSERA_SHARED int64_t start_of(int64_t line) const { return line / inner * length * inner + line % inner; }
  int64_t bytes() const { return elements() * size_of(type); }
  std::string details() const { return format_text("{}x{}x{} {}", {outer, length, inner, type}); }
  bool operator==(const LineShape&) const = default;
};

inline Elements reals(const LineShape& shape) { return reals(shape.type, shape.elements()); }

// A token's row of `qkv` holds all query heads, then all key heads, then all value heads.
// Query head h uses key and value head h / (heads / kv_heads).
struct AttentionShape {
  int64_t samples = 0, sequence = 0, heads = 0, kv_heads = 0, head_width = 0;
  DType type{};

  TESSERA_SHARED int64_t tokens() const { return samples * sequence; }
  TESSERA_SHARED int64_t qkv_width() const { return (heads + 2 * kv_heads) * head_width; }
  TESSERA_SHARED int64_t out_width() const { return heads * head_width; }
  Elements qkv() const { return reals(type, tokens() * qkv_width()); }
  Elements out() const { return reals(type, tokens() * out_width()); }
  Elements statistics() const { return floats(tokens() * heads); }
  std::string details() const {
    return format_text("{}x{} heads={}/{} width={} {}", {samples, sequence, heads, kv_heads, head_width, type});
  }
  bool operator==(const AttentionShape&) const = default;
};

// How a window moves along one axis of an image, which has `padding` more pixels at either end.
struct WindowAxis {
  int64_t size = 1, kernel = 1, stride = 1, padding = 0;
  int64_t dilation = 1;  // The distance between its taps. Only a convolution's may be above 1.

  TESSERA_SHARED int64_t reach() const { return dilation * (kernel - 1) + 1; }
  TESSERA_SHARED int64_t out() const { return (size + 2 * padding - reach()) / stride + 1; }
  bool operator==(const WindowAxis&) const = default;
};

// Depth, rows and columns. Leading axes that are not given have one pixel, so a 1-D window is a 2-D one with one row.
struct WindowAxes : std::array<WindowAxis, 3> {
  WindowAxes() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): one axis is listed in braces, as two and three are.
  WindowAxes(WindowAxis columns) : WindowAxes({}, {}, columns) {}
  WindowAxes(WindowAxis rows, WindowAxis columns) : WindowAxes({}, rows, columns) {}
  WindowAxes(WindowAxis depth, WindowAxis rows, WindowAxis columns) : array{depth, rows, columns} {}
};

// From images x to images y, both [samples, channels, axes...]. Weights are
// [out_channels, channels / groups, kernels...].
struct WindowShape {
  int64_t samples = 0, channels = 0, out_channels = 0;
  WindowAxes axes;
  DType type{};
  int64_t groups = 1;  // Of channels. A convolution connects each group of x with the same one of y.

  TESSERA_SHARED const WindowAxis& depth() const { return axes[0]; }
  TESSERA_SHARED const WindowAxis& rows() const { return axes[1]; }
  TESSERA_SHARED const WindowAxis& columns() const { return axes[2]; }
  bool has_depth() const { return depth() != WindowAxis{}; }
  bool is_dilated() const { return depth().dilation * rows().dilation * columns().dilation > 1; }
  TESSERA_SHARED int64_t group_channels() const { return channels / groups; }
  TESSERA_SHARED int64_t group_out_channels() const { return out_channels / groups; }

  // These lists are as oneDNN and cuDNN take them: with two axes, or three if there is depth.
  std::vector<int64_t> per_axis(auto member, std::vector<int64_t> list = {}) const {
    for (size_t i = has_depth() ? 0 : 1; i < axes.size(); ++i) list.push_back(std::invoke(member, axes[i]));
    return list;
  }
  std::vector<int64_t> x_sizes() const { return per_axis(&WindowAxis::size, {samples, channels}); }
  std::vector<int64_t> y_sizes() const { return per_axis(&WindowAxis::out, {samples, out_channels}); }
  std::vector<int64_t> weight_sizes() const { return per_axis(&WindowAxis::kernel, {out_channels, group_channels()}); }

  TESSERA_SHARED LineShape x() const { return {samples, channels, depth().size * rows().size * columns().size, type}; }
  TESSERA_SHARED LineShape y() const {
    return {samples, out_channels, depth().out() * rows().out() * columns().out(), type};
  }
  TESSERA_SHARED int64_t taps() const { return depth().kernel * rows().kernel * columns().kernel; }
  TESSERA_SHARED int64_t weights() const { return out_channels * group_channels() * taps(); }
  // Of any one of a convolution's three kernels, with a multiply-add as two.
  double operations() const { return 2 * static_cast<double>(y().lines()) * static_cast<double>(weights()); }
  KernelWork convolution_work() const { return {.matmul_operations = operations(), .matmul_type = type}; }
  std::string details() const {
    const auto text = [&](int64_t WindowAxis::*member) {
      return (has_depth() ? format_text("{}x", {depth().*member}) : "") +
             format_text("{}x{}", {rows().*member, columns().*member});
    };
    return format_text("{}x{}x", {samples, channels}) + text(&WindowAxis::size) +
           format_text(" {} to {} kernel=", {type, out_channels}) + text(&WindowAxis::kernel) +
           " stride=" + text(&WindowAxis::stride) + " padding=" + text(&WindowAxis::padding) +
           (is_dilated() ? " dilation=" + text(&WindowAxis::dilation) : "") +
           (groups > 1 ? format_text(" groups={}", {groups}) : "");
  }
  bool operator==(const WindowShape&) const = default;
};

// The kernels that oneDNN and cuDNN run.
template <class K>
concept Windowed = std::same_as<decltype(K::shape), WindowShape>;

}  // namespace tessera::kernels
