#pragma once

#include "tessera/kernels/fp8.hpp"

// The residual stream, gains, biases and statistics are f32. `type` is that of the branches on either side.
namespace tessera::kernels {

// y = (x - mean) * rstd * gain + bias along each row. With a branch, sum = x + branch takes the place of x.
struct Norm {
  static constexpr const char* name = "norm";
  static constexpr Category category = Category::norm;
  int64_t rows = 0, width = 0;
  bool centred = false;  // LayerNorm. Otherwise RMSNorm, whose mean is 0.
  float epsilon = 0;
  DType type{};
  Ref x;
  Ref branch, sum;  // Both or neither.
  Ref gain;
  Ref bias;  // Optional.
  Ref y;
  Ref statistics;         // [rows,2]: mean, rstd
  Fp8Rows narrow;         // Optional, in bf16. Then so is y.
  float gain_offset = 0;  // Added to the stored gain.

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, floats(k.rows * k.width));
    visit("branch", k.branch, Access::read, reals(k.type, k.rows * k.width));
    visit("sum", k.sum, Access::write, floats(k.rows * k.width));
    visit("gain", k.gain, Access::read, floats(k.width));
    visit("bias", k.bias, Access::read, floats(k.width));
    visit("y", k.y, Access::write, reals(k.type, k.rows * k.width));
    visit("statistics", k.statistics, Access::write, floats(k.rows * 2));
    Fp8Rows::operands(k.narrow, k.rows, k.width, visit);
  }
  std::pair<Ref, Ref> in_place() const { return {x, sum}; }
  KernelWork work() const { return vector_work(30, rows * width); }
  std::string details() const {
    return format_text("{}x{} {} {}", {rows, width, type, centred ? "layer" : "rms"}) + text_if(branch, " branch") +
           text_if(bias, " bias") + narrow.details() + text_if(!y, " only") + text_if(gain_offset != 0, " offset");
  }
  bool operator==(const Norm&) const = default;
};

// dx = the norm's input gradient + dresidual. The gain's and bias's gradients are added in the same pass.
struct NormBackward {
  static constexpr const char* name = "norm_backward";
  static constexpr Category category = Category::norm;
  int64_t rows = 0, width = 0;
  bool centred = false;
  DType type{};
  Ref x;  // What was normalised: the forward kernel's sum, if it had one.
  Ref gain, statistics, dy;
  // Each of the rest is optional. Without dx, there are only dgain and dbias.
  Ref dresidual, dx;
  Ref dbranch;  // dx once more, as `type`
  Ref dgain, dbias;
  Ref dx_sums;  // Added to: the column sums of dx, which are the gradient of a bias on the branch.
  Workspace workspace;
  Fp8Rows narrow;  // Of dx, in bf16.
  float gain_offset = 0;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, floats(k.rows * k.width));
    visit("gain", k.gain, Access::read, floats(k.width));
    visit("statistics", k.statistics, Access::read, floats(k.rows * 2));
    visit("dy", k.dy, Access::read, reals(k.type, k.rows * k.width));
    visit("dresidual", k.dresidual, Access::read, floats(k.rows * k.width));
    visit("dx", k.dx, Access::write, floats(k.rows * k.width));
    visit("dbranch", k.dbranch, Access::write, reals(k.type, k.rows * k.width));
    visit("dgain", k.dgain, Access::update, floats(k.width));
    visit("dbias", k.dbias, Access::update, floats(k.width));
    visit("dx_sums", k.dx_sums, Access::update, floats(k.width));
    Fp8Rows::operands(k.narrow, k.rows, k.width, visit);
  }
  // How many of dgain, dbias and dx_sums it forms.
  TESSERA_SHARED int64_t column_sums() const { return (dgain ? 1 : 0) + (dbias ? 1 : 0) + (dx_sums ? 1 : 0); }
  std::pair<Ref, Ref> in_place() const { return {dresidual, dx}; }
  KernelWork work() const { return vector_work(35, rows * width); }
  std::string details() const {
    return format_text("{}x{} {} {}", {rows, width, type, centred ? "layer" : "rms"}) + text_if(!dx, " no input") +
           text_if(!dgain, " no gain") + text_if(dresidual, " residual") + text_if(dbranch, " branch") +
           text_if(dbias, " bias") + text_if(dx_sums, " sums") + narrow.details() +
           text_if(gain_offset != 0, " offset");
  }
  bool operator==(const NormBackward&) const = default;
};

}  // namespace tessera::kernels
