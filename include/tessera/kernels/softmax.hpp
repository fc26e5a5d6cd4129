#pragma once

#include "tessera/kernels/shapes.hpp"

// Kernels that work along any one dimension of a tensor.
namespace tessera::kernels {

struct Softmax {
  static constexpr const char* name = "softmax";
  static constexpr Category category = Category::elementwise;
  LineShape shape;
  Ref x, y;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, reals(k.shape));
    visit("y", k.y, Access::write, reals(k.shape));
  }
  std::pair<Ref, Ref> in_place() const { return {x, y}; }
  KernelWork work() const { return vector_work(45, shape.elements()); }
  std::string details() const { return shape.details(); }
  bool operator==(const Softmax&) const = default;
};

struct SoftmaxBackward {
  static constexpr const char* name = "softmax_backward";
  static constexpr Category category = Category::elementwise;
  LineShape shape;
  Ref y, dy, dx;

  static void operands(auto& k, auto&& visit) {
    visit("y", k.y, Access::read, reals(k.shape));
    visit("dy", k.dy, Access::read, reals(k.shape));
    visit("dx", k.dx, Access::write, reals(k.shape));
  }
  std::pair<Ref, Ref> in_place() const { return {dy, dx}; }
  KernelWork work() const { return {}; }
  std::string details() const { return shape.details(); }
  bool operator==(const SoftmaxBackward&) const = default;
};

// A classifier's loss, for lines of logits along any dimension. Unlike CrossEntropy, it keeps the logits and counts
// correct answers, and it cannot work on a shard. All results are 0 where the target is `unscored`.
struct SoftmaxCrossEntropy {
  static constexpr const char* name = "softmax_cross_entropy";
  static constexpr Category category = Category::loss;
  LineShape shape;
  Ref logits;
  Ref targets;        // i32, one for each line
  Ref losses;         // f32: the cross-entropy
  Ref hits;           // f32: 1 if the first of the largest logits is the target's, otherwise 0
  Ref step, dlogits;  // Both or neither: StepValues, and (softmax - one-hot) * target_weight.

  static void operands(auto& k, auto&& visit) {
    visit("logits", k.logits, Access::read, reals(k.shape));
    visit("targets", k.targets, Access::read, indices(k.shape.lines(), k.shape.length));
    visit("losses", k.losses, Access::write, floats(k.shape.lines()));
    visit("hits", k.hits, Access::write, floats(k.shape.lines()));
    visit("step", k.step, Access::read, step_values);
    visit("dlogits", k.dlogits, Access::write, reals(k.shape));
  }
  KernelWork work() const { return vector_work(45, shape.elements()); }
  std::string details() const { return shape.details() + text_if(step, " gradient"); }
  bool operator==(const SoftmaxCrossEntropy&) const = default;
};

}  // namespace tessera::kernels
