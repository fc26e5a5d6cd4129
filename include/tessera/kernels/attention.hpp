#pragma once

#include "tessera/kernels/shapes.hpp"

namespace tessera::kernels {

// Turns elements j and j + head_width / 2 of each query and key head by the angle of their position, and passes
// values through. The inverse turns them back, which is the gradient.
struct Rope {
  static constexpr const char* name = "rope";
  static constexpr Category category = Category::attention;
  AttentionShape shape;
  bool inverse = false;
  Ref table;  // f32 [sequence, head_width]: a position's cosines, then its sines
  Ref in, out;

  static void operands(auto& k, auto&& visit) {
    visit("table", k.table, Access::read, floats(k.shape.sequence * k.shape.head_width));
    visit("in", k.in, Access::read, k.shape.qkv());
    visit("out", k.out, Access::write, k.shape.qkv());
  }
  std::pair<Ref, Ref> in_place() const { return {in, out}; }
  KernelWork work() const { return {}; }
  std::string details() const { return shape.details() + text_if(inverse, " inverse"); }
  bool operator==(const Rope&) const = default;
};

// Causal, with scores scaled by 1 / sqrt(head_width). The full score matrix is never stored.
struct Attention {
  static constexpr const char* name = "attention";
  static constexpr Category category = Category::attention;
  AttentionShape shape;
  Ref qkv, out;
  Ref statistics;  // f32 [samples, heads, sequence]: the natural log-sum-exp of each query's scaled scores
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("qkv", k.qkv, Access::read, k.shape.qkv());
    visit("out", k.out, Access::write, k.shape.out());
    visit("statistics", k.statistics, Access::write, k.shape.statistics());
  }
  KernelWork work() const { return shape.causal_matmuls(2); }
  std::string details() const { return shape.details(); }
  bool operator==(const Attention&) const = default;
};

struct AttentionBackward {
  static constexpr const char* name = "attention_backward";
  static constexpr Category category = Category::attention;
  AttentionShape shape;
  Ref qkv, out, statistics, dout, dqkv;
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("qkv", k.qkv, Access::read, k.shape.qkv());
    visit("out", k.out, Access::read, k.shape.out());
    visit("statistics", k.statistics, Access::read, k.shape.statistics());
    visit("dout", k.dout, Access::read, k.shape.out());
    visit("dqkv", k.dqkv, Access::write, k.shape.qkv());
  }
  KernelWork work() const { return shape.causal_matmuls(5); }
  std::string details() const { return shape.details(); }
  bool operator==(const AttentionBackward&) const = default;
};

}  // namespace tessera::kernels
