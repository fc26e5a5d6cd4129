#pragma once

#include <utility>

#include "tessera/core/dtype.hpp"
#include "tessera/kernels/attention.hpp"
#include "tessera/kernels/operand.hpp"
#include "tessera/kernels/softmax.hpp"

// The residual stream, gains, biases and statistics are f32. `type` is that of the branches on either side.
namespace tessera::kernels {

// y = (x - mean) * rstd * gain + bias along each row. With a branch, sum = x + branch takes the place of x.
struct Norm {
  static constexpr const char* name = "norm";
  int64_t rows = 0, width = 0;
  bool centred = false;  // LayerNorm. Otherwise RMSNorm, whose mean is 0.
  float epsilon = 0;
  DType type{};
  Ref x;
  Ref branch, sum;  // Both or neither.
  Ref gain;
  Ref bias;  // Optional.
  Ref y;
  Ref statistics;  // [rows,2]: mean, rstd

  static void operands(auto& k, auto&& visit) {
    const int64_t wide = size_of(DType::f32);
    visit("x", k.x, Access::read, k.rows * k.width * wide);
    visit("branch", k.branch, Access::read, k.rows * k.width * size_of(k.type));
    visit("sum", k.sum, Access::write, k.rows * k.width * wide);
    visit("gain", k.gain, Access::read, k.width * wide);
    visit("bias", k.bias, Access::read, k.width * wide);
    visit("y", k.y, Access::write, k.rows * k.width * size_of(k.type));
    visit("statistics", k.statistics, Access::write, k.rows * 2 * wide);
  }
  std::pair<Ref, Ref> in_place() const { return {x, sum}; }
  bool operator==(const Norm&) const = default;
};

// dx = the norm's input gradient + dresidual. The gain's and bias's gradients are added in the same pass.
struct NormBackward {
  static constexpr const char* name = "norm_backward";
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

  static void operands(auto& k, auto&& visit) {
    const int64_t wide = size_of(DType::f32);
    visit("x", k.x, Access::read, k.rows * k.width * wide);
    visit("gain", k.gain, Access::read, k.width * wide);
    visit("statistics", k.statistics, Access::read, k.rows * 2 * wide);
    visit("dy", k.dy, Access::read, k.rows * k.width * size_of(k.type));
    visit("dresidual", k.dresidual, Access::read, k.rows * k.width * wide);
    visit("dx", k.dx, Access::write, k.rows * k.width * wide);
    visit("dbranch", k.dbranch, Access::write, k.rows * k.width * size_of(k.type));
    visit("dgain", k.dgain, Access::update, k.width * wide);
    visit("dbias", k.dbias, Access::update, k.width * wide);
    visit("dx_sums", k.dx_sums, Access::update, k.width * wide);
  }
  // How many of dgain, dbias and dx_sums it forms.
  TESSERA_SHARED int64_t column_sums() const { return (dgain ? 1 : 0) + (dbias ? 1 : 0) + (dx_sums ? 1 : 0); }
  std::pair<Ref, Ref> in_place() const { return {dresidual, dx}; }
  bool operator==(const NormBackward&) const = default;
};

// Normalises each run of length / groups channels of a sample, and gives every channel its own gain and bias.
struct GroupNorm {
  static constexpr const char* name = "group_norm";
  LineShape shape;  // Of x and y.
  int64_t groups = 0;
  float epsilon = 0;
  Ref x, gain, bias, y;
  Ref statistics;  // [outer, groups, 2]: mean, rstd

  static void operands(auto& k, auto&& visit) {
    const int64_t wide = size_of(DType::f32);
    visit("x", k.x, Access::read, k.shape.bytes());
    visit("gain", k.gain, Access::read, k.shape.length * wide);
    visit("bias", k.bias, Access::read, k.shape.length * wide);
    visit("y", k.y, Access::write, k.shape.bytes());
    visit("statistics", k.statistics, Access::write, k.shape.outer * k.groups * 2 * wide);
  }
  bool operator==(const GroupNorm&) const = default;
};

struct GroupNormBackward {
  static constexpr const char* name = "group_norm_backward";
  LineShape shape;
  int64_t groups = 0;
  Ref x, gain, statistics, dy;
  Ref dx, dgain, dbias;  // Each is optional.
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    const int64_t wide = size_of(DType::f32);
    visit("x", k.x, Access::read, k.shape.bytes());
    visit("gain", k.gain, Access::read, k.shape.length * wide);
    visit("statistics", k.statistics, Access::read, k.shape.outer * k.groups * 2 * wide);
    visit("dy", k.dy, Access::read, k.shape.bytes());
    visit("dx", k.dx, Access::write, k.shape.bytes());
    visit("dgain", k.dgain, Access::update, k.shape.length * wide);
    visit("dbias", k.dbias, Access::update, k.shape.length * wide);
  }
  std::pair<Ref, Ref> in_place() const { return {dy, dx}; }
  bool operator==(const GroupNormBackward&) const = default;
};

// An RMS norm of each query head and each key head of a packed qkv. Values pass through.
struct HeadNorm {
  static constexpr const char* name = "head_norm";
  AttentionShape shape;
  float epsilon = 0;
  Ref x, query_gain, key_gain, y;
  Ref statistics;  // [tokens, heads + kv_heads]: rstd

  static void operands(auto& k, auto&& visit) {
    const int64_t wide = size_of(DType::f32);
    visit("x", k.x, Access::read, k.shape.qkv_bytes());
    visit("query_gain", k.query_gain, Access::read, k.shape.head_width * wide);
    visit("key_gain", k.key_gain, Access::read, k.shape.head_width * wide);
    visit("y", k.y, Access::write, k.shape.qkv_bytes());
    visit("statistics", k.statistics, Access::write, k.shape.tokens() * (k.shape.heads + k.shape.kv_heads) * wide);
  }
  bool operator==(const HeadNorm&) const = default;
};

struct HeadNormBackward {
  static constexpr const char* name = "head_norm_backward";
  AttentionShape shape;
  Ref x, query_gain, key_gain, statistics, dy;
  Ref dx, dquery_gain, dkey_gain;  // Each is optional.
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    const int64_t wide = size_of(DType::f32);
    visit("x", k.x, Access::read, k.shape.qkv_bytes());
    visit("query_gain", k.query_gain, Access::read, k.shape.head_width * wide);
    visit("key_gain", k.key_gain, Access::read, k.shape.head_width * wide);
    visit("statistics", k.statistics, Access::read, k.shape.tokens() * (k.shape.heads + k.shape.kv_heads) * wide);
    visit("dy", k.dy, Access::read, k.shape.qkv_bytes());
    visit("dx", k.dx, Access::write, k.shape.qkv_bytes());
    visit("dquery_gain", k.dquery_gain, Access::update, k.shape.head_width * wide);
    visit("dkey_gain", k.dkey_gain, Access::update, k.shape.head_width * wide);
  }
  std::pair<Ref, Ref> in_place() const { return {dy, dx}; }
  bool operator==(const HeadNormBackward&) const = default;
};

}  // namespace tessera::kernels
