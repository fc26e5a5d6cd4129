#pragma once

#include <concepts>

#include "tessera/core/dtype.hpp"
#include "tessera/kernels/operand.hpp"
#include "tessera/kernels/softmax.hpp"

// Images are [samples, channels, height, width].
namespace tessera::kernels {

// How a window moves along one side of an image, which has `padding` more pixels at either end.
struct WindowAxis {
  int64_t size = 0, kernel = 1, stride = 1, padding = 0;

  TESSERA_SHARED int64_t out() const { return (size + 2 * padding - kernel) / stride + 1; }
  bool operator==(const WindowAxis&) const = default;
};

// From x to y. Weights are [out_channels, channels, rows.kernel, columns.kernel].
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
  bool operator==(const WindowShape&) const = default;
};

// The kernels that oneDNN and cuDNN run.
template <class K>
concept Windowed = std::same_as<decltype(K::shape), WindowShape>;

// A cross-correlation, with zeros for padding. Sums are formed in fp32.
struct Convolution {
  static constexpr const char* name = "convolution";
  WindowShape shape;
  Ref x, weight, y;
  Ref bias;                // Optional.
  bool rectified = false;  // A ReLU comes last.
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, k.shape.x().bytes());
    visit("weight", k.weight, Access::read, k.shape.weights() * size_of(k.shape.type));
    visit("bias", k.bias, Access::read, k.shape.out_channels * size_of(k.shape.type));
    visit("y", k.y, Access::write, k.shape.y().bytes());
  }
  double operations() const { return shape.operations(); }
  bool operator==(const Convolution&) const = default;
};

struct ConvolutionInputGradient {
  static constexpr const char* name = "convolution_input_gradient";
  WindowShape shape;
  Ref dy, weight, dx;
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("dy", k.dy, Access::read, k.shape.y().bytes());
    visit("weight", k.weight, Access::read, k.shape.weights() * size_of(k.shape.type));
    visit("dx", k.dx, Access::write, k.shape.x().bytes());
  }
  double operations() const { return shape.operations(); }
  bool operator==(const ConvolutionInputGradient&) const = default;
};

struct ConvolutionWeightGradient {
  static constexpr const char* name = "convolution_weight_gradient";
  WindowShape shape;
  Ref x, dy;
  Ref dweight;  // f32, added to
  Ref dbias;    // Optional f32, added to.
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, k.shape.x().bytes());
    visit("dy", k.dy, Access::read, k.shape.y().bytes());
    visit("dweight", k.dweight, Access::update, k.shape.weights() * size_of(DType::f32));
    visit("dbias", k.dbias, Access::update, k.shape.out_channels * size_of(DType::f32));
  }
  double operations() const { return shape.operations(); }
  bool operator==(const ConvolutionWeightGradient&) const = default;
};

// Each window's largest pixel, or its mean, in which padding counts as zeros. Padding is at most half a window.
struct Pooling {
  static constexpr const char* name = "pooling";
  WindowShape shape;
  bool maximum = false;
  Ref x, y;
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, k.shape.x().bytes());
    visit("y", k.y, Access::write, k.shape.y().bytes());
  }
  bool operator==(const Pooling&) const = default;
};

// Of equal largest pixels, the first gets the gradient.
struct PoolingBackward {
  static constexpr const char* name = "pooling_backward";
  WindowShape shape;
  bool maximum = false;
  Ref x, y;  // Only for the maximum.
  Ref dy, dx;
  bool rectified = false;  // x is a ReLU's output, and dx is the gradient of that ReLU's input.
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, k.shape.x().bytes());
    visit("y", k.y, Access::read, k.shape.y().bytes());
    visit("dy", k.dy, Access::read, k.shape.y().bytes());
    visit("dx", k.dx, Access::write, k.shape.x().bytes());
  }
  bool operator==(const PoolingBackward&) const = default;
};

// Makes each pixel of a [rows, columns] image a square of scale x scale. Backward, it sums each square.
struct Upsample {
  static constexpr const char* name = "upsample";
  int64_t rows = 0, columns = 0, scale = 0;
  bool backward = false;
  DType type{};
  Ref in, out;

  static void operands(auto& k, auto&& visit) {
    const int64_t small = k.rows * k.columns * size_of(k.type), large = small * k.scale * k.scale;
    visit("in", k.in, Access::read, k.backward ? large : small);
    visit("out", k.out, Access::write, k.backward ? small : large);
  }
  bool operator==(const Upsample&) const = default;
};

}  // namespace tessera::kernels
