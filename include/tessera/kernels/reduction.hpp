#pragma once

#include "tessera/kernels/shapes.hpp"

namespace tessera::kernels {

// sums[c] += the sum over o and i of in[o,c,i]
struct ChannelSum {
  static constexpr const char* name = "channel_sum";
  static constexpr Category category = Category::elementwise;
  LineShape shape;
  Ref in, sums;
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("in", k.in, Access::read, reals(k.shape));
    visit("sums", k.sums, Access::update, floats(k.shape.length));
  }
  KernelWork work() const { return vector_work(shape.inner == 1 ? 12 : 0, shape.elements()); }
  std::string details() const { return shape.details(); }
  bool operator==(const ChannelSum&) const = default;
};

// *total += the sum of f32 values, or of their squares.
struct Sum {
  static constexpr const char* name = "sum";
  static constexpr Category category = Category::elementwise;
  int64_t count = 0;
  bool squares = false;
  Ref in, total;
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("in", k.in, Access::read, floats(k.count));
    visit("total", k.total, Access::update, reals(DType::f64, 1));
  }
  KernelWork work() const { return {.vector_operations = 14 * static_cast<double>(count), .never_cached = true}; }
  std::string details() const { return format_text("{}", {count}) + text_if(squares, " squares"); }
  bool operator==(const Sum&) const = default;
};

}  // namespace tessera::kernels
