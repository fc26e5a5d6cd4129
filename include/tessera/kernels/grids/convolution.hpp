#pragma once

#include "tessera/kernels/shapes.hpp"

namespace tessera::kernels {

// A cross-correlation, with zeros for padding. Sums are formed in fp32.
struct Convolution {
  static constexpr const char* name = "convolution";
  static constexpr Category category = Category::convolution;
  WindowShape shape;
  Ref x, weight, y;
  Ref bias;                // Optional.
  bool rectified = false;  // A ReLU comes last.
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, reals(k.shape.x()));
    visit("weight", k.weight, Access::read, reals(k.shape.type, k.shape.weights()));
    visit("bias", k.bias, Access::read, reals(k.shape.type, k.shape.out_channels));
    visit("y", k.y, Access::write, reals(k.shape.y()));
  }
  KernelWork work() const { return shape.convolution_work(); }
  std::string details() const { return shape.details() + text_if(bias, " bias") + text_if(rectified, " relu"); }
  bool operator==(const Convolution&) const = default;
};

struct ConvolutionInputGradient {
  static constexpr const char* name = "convolution_input_gradient";
  static constexpr Category category = Category::convolution;
  WindowShape shape;
  Ref dy, weight, dx;
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("dy", k.dy, Access::read, reals(k.shape.y()));
    visit("weight", k.weight, Access::read, reals(k.shape.type, k.shape.weights()));
    visit("dx", k.dx, Access::write, reals(k.shape.x()));
  }
  KernelWork work() const { return shape.convolution_work(); }
  std::string details() const { return shape.details(); }
  bool operator==(const ConvolutionInputGradient&) const = default;
};

struct ConvolutionWeightGradient {
  static constexpr const char* name = "convolution_weight_gradient";
  static constexpr Category category = Category::convolution;
  WindowShape shape;
  Ref x, dy;
  Ref dweight;  // f32, added to
  Ref dbias;    // Optional f32, added to.
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, reals(k.shape.x()));
    visit("dy", k.dy, Access::read, reals(k.shape.y()));
    visit("dweight", k.dweight, Access::update, floats(k.shape.weights()));
    visit("dbias", k.dbias, Access::update, floats(k.shape.out_channels));
  }
  KernelWork work() const { return shape.convolution_work(); }
  std::string details() const { return shape.details() + text_if(dbias, " bias"); }
  bool operator==(const ConvolutionWeightGradient&) const = default;
};

}  // namespace tessera::kernels
