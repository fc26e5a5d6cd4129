#pragma once

#include "tessera/kernels/activation.hpp"
#include "tessera/kernels/shapes.hpp"

// Kernels that shrink or enlarge images.
namespace tessera::kernels {

// Each window's largest pixel, or its mean, in which padding counts as zeros. Padding is at most half a window.
struct Pooling {
  static constexpr const char* name = "pooling";
  static constexpr Category category = Category::convolution;
  WindowShape shape;
  bool maximum = false;
  Ref x, y;
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, reals(k.shape.x()));
    visit("y", k.y, Access::write, reals(k.shape.y()));
  }
  KernelWork work() const { return {}; }
  std::string details() const { return shape.details() + (maximum ? " max" : " mean"); }
  bool operator==(const Pooling&) const = default;
};

// Of equal largest pixels, the first gets the gradient.
struct PoolingBackward {
  static constexpr const char* name = "pooling_backward";
  static constexpr Category category = Category::convolution;
  WindowShape shape;
  bool maximum = false;
  Ref x, y;  // Only for the maximum.
  Ref dy, dx;
  bool rectified = false;  // x is a ReLU's output, and dx is the gradient of that ReLU's input.
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, reals(k.shape.x()));
    visit("y", k.y, Access::read, reals(k.shape.y()));
    visit("dy", k.dy, Access::read, reals(k.shape.y()));
    visit("dx", k.dx, Access::write, reals(k.shape.x()));
  }
  KernelWork work() const { return {}; }
  std::string details() const { return shape.details() + (maximum ? " max" : " mean") + text_if(rectified, " relu"); }
  bool operator==(const PoolingBackward&) const = default;
};

// For a back end that cannot fuse the ReLU: what remains after the pooling's own gradient.
inline ActivateBackward relu_gradient_after(const PoolingBackward& k) {
  return {.function = ActivationFunction::relu,
          .count = k.shape.x().elements(),
          .type = k.shape.type,
          .saved = k.x,
          .dy = k.dx,
          .dx = k.dx};
}

// Makes each pixel of a [rows, columns] image a square of scale x scale. Backward, it sums each square.
struct Upsample {
  static constexpr const char* name = "upsample";
  static constexpr Category category = Category::convolution;
  int64_t rows = 0, columns = 0, scale = 0;
  bool backward = false;
  DType type{};
  Ref in, out;

  static void operands(auto& k, auto&& visit) {
    const int64_t small = k.rows * k.columns, large = small * k.scale * k.scale;
    visit("in", k.in, Access::read, reals(k.type, k.backward ? large : small));
    visit("out", k.out, Access::write, reals(k.type, k.backward ? small : large));
  }
  KernelWork work() const { return {}; }
  std::string details() const {
    return format_text("{}x{} {} scale={}", {rows, columns, type, scale}) + text_if(backward, " backward");
  }
  bool operator==(const Upsample&) const = default;
};

}  // namespace tessera::kernels
