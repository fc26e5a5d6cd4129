#pragma once

#include "tessera/kernels/sequences/attention.hpp"

// Norms of groups of channels. Gains, biases and statistics are f32.
namespace tessera::kernels {

// Normalises each run of length / groups channels of a sample, and gives every channel its own gain and bias.
struct GroupNorm {
  static constexpr const char* name = "group_norm";
  static constexpr Category category = Category::norm;
  LineShape shape;  // Of x and y.
  int64_t groups = 0;
  float epsilon = 0;
  Ref x, gain, bias, y;
  Ref statistics;  // [outer, groups, 2]: mean, rstd

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, reals(k.shape));
    visit("gain", k.gain, Access::read, floats(k.shape.length));
    visit("bias", k.bias, Access::read, floats(k.shape.length));
    visit("y", k.y, Access::write, reals(k.shape));
    visit("statistics", k.statistics, Access::write, floats(k.shape.outer * k.groups * 2));
  }
  KernelWork work() const { return vector_work(30, shape.elements()); }
  std::string details() const { return format_text("{} groups={}", {shape.details(), groups}); }
  bool operator==(const GroupNorm&) const = default;
};

struct GroupNormBackward {
  static constexpr const char* name = "group_norm_backward";
  static constexpr Category category = Category::norm;
  LineShape shape;
  int64_t groups = 0;
  Ref x, gain, statistics, dy;
  Ref dx, dgain, dbias;  // Each is optional.
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, reals(k.shape));
    visit("gain", k.gain, Access::read, floats(k.shape.length));
    visit("statistics", k.statistics, Access::read, floats(k.shape.outer * k.groups * 2));
    visit("dy", k.dy, Access::read, reals(k.shape));
    visit("dx", k.dx, Access::write, reals(k.shape));
    visit("dgain", k.dgain, Access::update, floats(k.shape.length));
    visit("dbias", k.dbias, Access::update, floats(k.shape.length));
  }
  std::pair<Ref, Ref> in_place() const { return {dy, dx}; }
  KernelWork work() const { return vector_work(35, shape.elements()); }
  std::string details() const {
    return format_text("{} groups={}", {shape.details(), groups}) + text_if(dx, " input") + text_if(dgain, " gain") +
           text_if(dbias, " bias");
  }
  bool operator==(const GroupNormBackward&) const = default;
};

// An RMS norm of each query head and each key head of a packed qkv. Values pass through.
struct HeadNorm {
  static constexpr const char* name = "head_norm";
  static constexpr Category category = Category::norm;
  AttentionShape shape;
  float epsilon = 0;
  Ref x, query_gain, key_gain, y;
  Ref statistics;         // [tokens, heads + kv_heads]: rstd
  Rotation rotation;      // Optional.
  float gain_offset = 0;  // Added to the stored gains.

  // What the rotation does, in place.
  Rope rope() const { return {shape, false, rotation, y, y}; }

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, k.shape.qkv());
    visit("query_gain", k.query_gain, Access::read, floats(k.shape.head_width));
    visit("key_gain", k.key_gain, Access::read, floats(k.shape.head_width));
    visit("y", k.y, Access::write, k.shape.qkv());
    visit("statistics", k.statistics, Access::write, floats(k.shape.tokens() * (k.shape.heads + k.shape.kv_heads)));
    Rotation::operands(k.rotation, k.shape, visit);
  }
  KernelWork work() const { return {}; }
  std::string details() const { return shape.details() + rotation.details() + text_if(gain_offset != 0, " offset"); }
  bool operator==(const HeadNorm&) const = default;
};

struct HeadNormBackward {
  static constexpr const char* name = "head_norm_backward";
  static constexpr Category category = Category::norm;
  AttentionShape shape;
  Ref x, query_gain, key_gain, statistics, dy;
  Ref dx, dquery_gain, dkey_gain;  // Each is optional.
  Workspace workspace;
  Rotation rotation;  // Optional, with dx.
  float gain_offset = 0;

  // With a rotation, it is these two.
  Rope rope() const { return {shape, true, rotation, dy, dx}; }
  HeadNormBackward after_rope() const {
    return {shape, x, query_gain, key_gain, statistics, dx, dx, dquery_gain, dkey_gain, workspace, {}, gain_offset};
  }

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, k.shape.qkv());
    visit("query_gain", k.query_gain, Access::read, floats(k.shape.head_width));
    visit("key_gain", k.key_gain, Access::read, floats(k.shape.head_width));
    visit("statistics", k.statistics, Access::read, floats(k.shape.tokens() * (k.shape.heads + k.shape.kv_heads)));
    visit("dy", k.dy, Access::read, k.shape.qkv());
    visit("dx", k.dx, Access::write, k.shape.qkv());
    visit("dquery_gain", k.dquery_gain, Access::update, floats(k.shape.head_width));
    visit("dkey_gain", k.dkey_gain, Access::update, floats(k.shape.head_width));
    Rotation::operands(k.rotation, k.shape, visit);
  }
  std::pair<Ref, Ref> in_place() const { return {rotation.table ? Ref{} : dy, dx}; }
  KernelWork work() const { return {}; }
  std::string details() const {
    return shape.details() + text_if(dx, " input") + text_if(dquery_gain, " queries") + text_if(dkey_gain, " keys") +
           rotation.details() + text_if(gain_offset != 0, " offset");
  }
  bool operator==(const HeadNormBackward&) const = default;
};

}  // namespace tessera::kernels
