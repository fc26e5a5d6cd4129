#pragma once

#include <cmath>

#include "tessera/core/arithmetic.hpp"
#include "tessera/kernels/shapes.hpp"

namespace tessera::kernels {

// Of a head's first w elements, turns j and j + w / 2 by the angle of its position.
struct Rotation {
  Ref table;                   // f32 [positions, w]: a position's cosines, then its sines
  Ref positions;               // Optional i32 [samples, sequence]. Otherwise a token's position is its index.
  int64_t position_limit = 0;  // They are below it.
  int64_t partial = 0;         // w, where it is less than the head's width. Only Rope takes that.

  TESSERA_SHARED int64_t width(const AttentionShape& shape) const { return partial > 0 ? partial : shape.head_width; }
  // `index` is the token's within its sample.
  TESSERA_SHARED const float* angles(const AttentionShape& shape, int64_t token, int64_t index) const {
    return table.as<float>() + (positions ? positions.as<int32_t>()[token] : index) * width(shape);
  }
  static void operands(auto& own, const AttentionShape& shape, auto&& visit) {
    const int64_t rows = own.position_limit > 0 ? own.position_limit : shape.sequence;
    visit("table", own.table, Access::read, floats(rows * own.width(shape)));
    visit("positions", own.positions, Access::read, indices(shape.tokens(), own.position_limit));
  }
  const char* details() const { return positions ? " rope packed" : text_if(table, " rope"); }
  bool operator==(const Rotation&) const = default;
};

// Turns each query and key head, and passes values through. The inverse turns them back, which is the gradient.
struct Rope {
  static constexpr const char* name = "rope";
  static constexpr Category category = Category::attention;
  AttentionShape shape;
  bool inverse = false;
  Rotation rotation;
  Ref in, out;

  static void operands(auto& k, auto&& visit) {
    Rotation::operands(k.rotation, k.shape, visit);
    visit("in", k.in, Access::read, k.shape.qkv());
    visit("out", k.out, Access::write, k.shape.qkv());
  }
  std::pair<Ref, Ref> in_place() const { return {in, out}; }
  KernelWork work() const { return {}; }
  std::string details() const {
    return shape.details() + text_if(inverse, " inverse") + text_if(rotation.positions, " packed") +
           (rotation.partial > 0 ? format_text(" first={}", {rotation.partial}) : "");
  }
  bool operator==(const Rope&) const = default;
};

// The most documents in a packed row. Its padding counts as one more. cuDNN's ragged form needs such a bound.
constexpr int64_t most_documents(int64_t sequence) { return std::min(sequence, std::max<int64_t>(64, sequence / 16)); }

// Which keys a query sees, and how it scores them.
struct AttentionForm {
  bool causal = true;  // Otherwise it sees them all, and there are neither documents nor a window.
  int64_t window = 0;  // Above 0: only so many, its own included.
  float scale = 0;     // 0 stands for 1 / sqrt(head_width).
  // Optional i32 [samples, keys]: each token's place in its document. A query sees no earlier document.
  Ref positions;
  // Optional [samples, keys, 2 * kv_heads * head_width]: the keys and the values. `qkv` then holds only the queries.
  Ref kv;
  int64_t keys = 0;  // With `kv`.
  Ref query_offset;  // Optional i32, with `kv`: the key at which the first query stands.

  bool operator==(const AttentionForm&) const = default;
};

// Where attention finds things. All that the back ends know of masks is `keys_seen`.
struct AttentionGeometry {
  AttentionShape shape;
  AttentionForm form;

  TESSERA_SHARED int64_t keys() const { return form.kv ? form.keys : shape.sequence; }
  TESSERA_SHARED int64_t query_pitch() const { return form.kv ? shape.out_width() : shape.qkv_width(); }
  TESSERA_SHARED int64_t kv_pitch() const {
    return form.kv ? 2 * shape.kv_heads * shape.head_width : shape.qkv_width();
  }
  // Counted in heads, along a row of the operand that holds the keys.
  TESSERA_SHARED int64_t key_head(int64_t kv_head) const { return (form.kv ? 0 : shape.heads) + kv_head; }
  TESSERA_SHARED int64_t value_head(int64_t kv_head) const { return key_head(kv_head) + shape.kv_heads; }
  float scale() const {
    return form.scale != 0 ? form.scale : static_cast<float>(1 / std::sqrt(static_cast<double>(shape.head_width)));
  }

  // Neither end ever falls from one query to the next.
  TESSERA_SHARED Range keys_seen(int64_t sample, int64_t query) const {
    if (!form.causal) return {0, keys()};
    const int64_t own = part_number(form.query_offset) + query;
    int64_t earlier = form.positions ? form.positions.as<int32_t>()[sample * keys() + own] : own;
    if (form.window > 0 && earlier >= form.window) earlier = form.window - 1;
    return {earlier < own ? own - earlier : 0, own + 1};
  }

  // The statistics are [samples, heads, sequence]. With documents they are [samples, sequence, heads], as cuDNN's
  // ragged form needs them.
  TESSERA_SHARED int64_t statistic(int64_t sample, int64_t head, int64_t query) const {
    if (form.positions) return (sample * shape.sequence + query) * shape.heads + head;
    return (sample * shape.heads + head) * shape.sequence + query;
  }

  Elements queries() const { return reals(shape.type, shape.tokens() * query_pitch()); }
  Elements keys_and_values() const { return reals(shape.type, shape.samples * keys() * kv_pitch()); }

  // For each query and head. A plan cannot know where documents end, so it counts a row as one.
  double mean_keys_seen() const {
    if (!form.causal) return static_cast<double>(keys());
    const auto all = static_cast<double>(keys());
    const double window = form.window > 0 ? std::min(static_cast<double>(form.window), all) : all;
    // Queries apart from the keys are taken to be the last.
    if (form.kv) return std::min(window, all - static_cast<double>(shape.sequence - 1) / 2);
    return window - window * (window - 1) / (2 * all);
  }
  KernelWork matmuls(int count) const {
    const double each = 2 * static_cast<double>(shape.tokens() * shape.out_width()) * mean_keys_seen();
    return {.matmul_operations = count * each, .matmul_type = shape.type};
  }

  std::string details() const {
    return shape.details() + text_if(!form.causal, " not causal") + text_if(form.positions, " packed") +
           (form.window > 0 ? format_text(" window={}", {form.window}) : "") +
           (form.scale != 0 ? format_text(" scale={}", {form.scale}) : "") +
           (form.kv ? format_text(" keys={}", {form.keys}) : "") + text_if(form.query_offset, " offset");
  }
};

void attention_inputs(auto& k, auto&& visit) {
  const AttentionGeometry at = k.geometry();
  visit("qkv", k.qkv, Access::read, at.queries());
  visit("kv", k.form.kv, Access::read, at.keys_and_values());
  visit("positions", k.form.positions, Access::read, indices(k.shape.samples * at.keys(), at.keys()));
  visit("query_offset", k.form.query_offset, Access::read, indices(1, at.keys() - k.shape.sequence + 1));
}

// The full score matrix is never stored.
struct Attention {
  static constexpr const char* name = "attention";
  static constexpr Category category = Category::attention;
  AttentionShape shape;
  Ref qkv, out;
  Ref statistics;  // f32: the natural log-sum-exp of each query's scaled scores
  Workspace workspace;
  AttentionForm form;

  TESSERA_SHARED AttentionGeometry geometry() const { return {shape, form}; }
  const Ref& keys_and_values() const { return form.kv ? form.kv : qkv; }

  static void operands(auto& k, auto&& visit) {
    attention_inputs(k, visit);
    visit("out", k.out, Access::write, k.shape.out());
    visit("statistics", k.statistics, Access::write, k.shape.statistics());
  }
  KernelWork work() const { return geometry().matmuls(2); }
  std::string details() const { return geometry().details(); }
  bool operator==(const Attention&) const = default;
};

struct AttentionBackward {
  static constexpr const char* name = "attention_backward";
  static constexpr Category category = Category::attention;
  AttentionShape shape;
  Ref qkv, out, statistics, dout, dqkv;
  Workspace workspace;
  AttentionForm form;
  Ref dkv;  // With `form.kv`.

  TESSERA_SHARED AttentionGeometry geometry() const { return {shape, form}; }
  const Ref& keys_and_values() const { return form.kv ? form.kv : qkv; }
  TESSERA_SHARED const Ref& dkeys_and_values() const { return dkv ? dkv : dqkv; }
  // The kernel that left `out` and `statistics`.
  Attention forward() const { return {shape, qkv, out, statistics, workspace, form}; }

  static void operands(auto& k, auto&& visit) {
    attention_inputs(k, visit);
    visit("out", k.out, Access::read, k.shape.out());
    visit("statistics", k.statistics, Access::read, k.shape.statistics());
    visit("dout", k.dout, Access::read, k.shape.out());
    visit("dqkv", k.dqkv, Access::write, k.geometry().queries());
    visit("dkv", k.dkv, Access::write, k.geometry().keys_and_values());
  }
  KernelWork work() const { return geometry().matmuls(5); }
  std::string details() const { return geometry().details(); }
  bool operator==(const AttentionBackward&) const = default;
};

}  // namespace tessera::kernels
