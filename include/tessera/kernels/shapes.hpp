#pragma once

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
  // So many matmuls over the causal half of the scores.
  KernelWork causal_matmuls(int count) const {
    const double each = static_cast<double>(tokens() * out_width()) * static_cast<double>(sequence + 1);
    return {.matmul_operations = count * each, .matmul_type = type};
  }
  std::string details() const {
    return format_text("{}x{} heads={}/{} width={} {}", {samples, sequence, heads, kv_heads, head_width, type});
  }
  bool operator==(const AttentionShape&) const = default;
};

// How a window moves along one axis of an image, which has `padding` more pixels at either end.
struct WindowAxis {
  int64_t size = 0, kernel = 1, stride = 1, padding = 0;

  TESSERA_SHARED int64_t out() const { return (size + 2 * padding - kernel) / stride + 1; }
  bool operator==(const WindowAxis&) const = default;
};

// From images x to images y, both [samples, channels, height, width].
// Weights are [out_channels, channels, rows.kernel, columns.kernel].
struct WindowShape {
  int64_t samples = 0, channels = 0, out_channels = 0;
  WindowAxis rows, columns;
  DType type{};

  TESSERA_SHARED LineShape x() const { return {samples, channels, rows.size * columns.size, type}; }
  TESSERA_SHARED LineShape y() const { return {samples, out_channels, rows.out() * columns.out(), type}; }
  TESSERA_SHARED int64_t taps() const { return rows.kernel * columns.kernel; }
  TESSERA_SHARED int64_t weights() const { return out_channels * channels * taps(); }
  // Of any one of a convolution's three kernels, with a multiply-add as two.
  double operations() const { return 2 * static_cast<double>(y().lines()) * static_cast<double>(weights()); }
  KernelWork convolution_work() const { return {.matmul_operations = operations(), .matmul_type = type}; }
  std::string details() const {
    return format_text("{}x{}x{}x{} {} to {} kernel={}x{} stride={}x{} padding={}x{}",
                       {samples, channels, rows.size, columns.size, type, out_channels, rows.kernel, columns.kernel,
                        rows.stride, columns.stride, rows.padding, columns.padding});
  }
  bool operator==(const WindowShape&) const = default;
};

// The kernels that oneDNN and cuDNN run.
template <class K>
concept Windowed = std::same_as<decltype(K::shape), WindowShape>;

}  // namespace tessera::kernels
