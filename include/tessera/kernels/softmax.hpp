#pragma once

#include <utility>

#include "tessera/core/dtype.hpp"
#include "tessera/kernels/operand.hpp"
#include "tessera/kernels/step_values.hpp"

// Kernels that work along any one dimension of a tensor.
namespace tessera::kernels {

// A tensor as [outer, length, inner]. A line runs along the middle dimension, so its elements are `inner` apart.
struct LineShape {
  int64_t outer = 0, length = 0, inner = 0;
  DType type{};

  TESSERA_SHARED int64_t lines() const { return outer * inner; }
  TESSERA_SHARED int64_t elements() const { return lines() * length; }
  TESSERA_SHARED int64_t start_of(int64_t line) const { return line / inner * length * inner + line % inner; }
  int64_t bytes() const { return elements() * size_of(type); }
  bool operator==(const LineShape&) const = default;
};

// out[o,c,i] = in[o,c,i] + bias[c]
struct AddChannels {
  static constexpr const char* name = "add_channels";
  LineShape shape;
  Ref in, bias, out;

  static void operands(auto& k, auto&& visit) {
    visit("in", k.in, Access::read, k.shape.bytes());
    visit("bias", k.bias, Access::read, k.shape.length * size_of(k.shape.type));
    visit("out", k.out, Access::write, k.shape.bytes());
  }
  std::pair<Ref, Ref> in_place() const { return {in, out}; }
  bool operator==(const AddChannels&) const = default;
};

// sums[c] += the sum over o and i of in[o,c,i]
struct ChannelSum {
  static constexpr const char* name = "channel_sum";
  LineShape shape;
  Ref in;
  Ref sums;  // f32
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("in", k.in, Access::read, k.shape.bytes());
    visit("sums", k.sums, Access::update, k.shape.length * size_of(DType::f32));
  }
  bool operator==(const ChannelSum&) const = default;
};

struct Softmax {
  static constexpr const char* name = "softmax";
  LineShape shape;
  Ref x, y;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, k.shape.bytes());
    visit("y", k.y, Access::write, k.shape.bytes());
  }
  std::pair<Ref, Ref> in_place() const { return {x, y}; }
  bool operator==(const Softmax&) const = default;
};

struct SoftmaxBackward {
  static constexpr const char* name = "softmax_backward";
  LineShape shape;
  Ref y, dy, dx;

  static void operands(auto& k, auto&& visit) {
    visit("y", k.y, Access::read, k.shape.bytes());
    visit("dy", k.dy, Access::read, k.shape.bytes());
    visit("dx", k.dx, Access::write, k.shape.bytes());
  }
  std::pair<Ref, Ref> in_place() const { return {dy, dx}; }
  bool operator==(const SoftmaxBackward&) const = default;
};

// Scores each line of logits against its target. All results are 0 where that is `unscored`.
struct SoftmaxCrossEntropy {
  static constexpr const char* name = "classify";
  LineShape shape;
  Ref logits;
  Ref targets;        // i32, one for each line
  Ref losses;         // f32: the cross-entropy
  Ref hits;           // f32: 1 if the first of the largest logits is the target's, otherwise 0
  Ref step, dlogits;  // Both or neither: StepValues, and (softmax - one-hot) * target_weight.

  static void operands(auto& k, auto&& visit) {
    visit("logits", k.logits, Access::read, k.shape.bytes());
    visit("targets", k.targets, Access::read, k.shape.lines() * size_of(DType::i32));
    visit("losses", k.losses, Access::write, k.shape.lines() * size_of(DType::f32));
    visit("hits", k.hits, Access::write, k.shape.lines() * size_of(DType::f32));
    visit("step", k.step, Access::read, int64_t{sizeof(StepValues)});
    visit("dlogits", k.dlogits, Access::write, k.shape.bytes());
  }
  bool operator==(const SoftmaxCrossEntropy&) const = default;
};

}  // namespace tessera::kernels
