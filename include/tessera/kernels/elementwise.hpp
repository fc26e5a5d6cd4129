#pragma once

#include "tessera/kernels/shapes.hpp"

namespace tessera::kernels {

struct Zero {
  static constexpr const char* name = "zero";
  static constexpr Category category = Category::elementwise;
  int64_t bytes = 0;
  Ref out;

  static void operands(auto& k, auto&& visit) { visit("out", k.out, Access::write, raw_bytes(k.bytes)); }
  KernelWork work() const { return {.never_cached = true}; }
  std::string details() const { return format_text("{} bytes", {bytes}); }
  bool operator==(const Zero&) const = default;
};

struct Convert {
  static constexpr const char* name = "convert";
  static constexpr Category category = Category::elementwise;
  int64_t count = 0;
  DType in_type{}, out_type{};
  Ref in, out;

  static void operands(auto& k, auto&& visit) {
    visit("in", k.in, Access::read, reals(k.in_type, k.count));
    visit("out", k.out, Access::write, reals(k.out_type, k.count));
  }
  KernelWork work() const { return {}; }
  std::string details() const { return format_text("{} {} to {}", {count, in_type, out_type}); }
  bool operator==(const Convert&) const = default;
};

// out = a + b, where only b has a type of its own.
struct Add {
  static constexpr const char* name = "add";
  static constexpr Category category = Category::elementwise;
  int64_t count = 0;
  DType type{}, b_type{};
  Ref a, b, out;

  static void operands(auto& k, auto&& visit) {
    visit("a", k.a, Access::read, reals(k.type, k.count));
    visit("b", k.b, Access::read, reals(k.b_type, k.count));
    visit("out", k.out, Access::write, reals(k.type, k.count));
  }
  std::pair<Ref, Ref> in_place() const { return {a, out}; }
  KernelWork work() const { return {}; }
  std::string details() const { return format_text("{} {}+{}", {count, type, b_type}); }
  bool operator==(const Add&) const = default;
};

struct Scale {
  static constexpr const char* name = "scale";
  static constexpr Category category = Category::elementwise;
  int64_t count = 0;
  DType type{};
  float factor = 1;
  Ref data;

  static void operands(auto& k, auto&& visit) { visit("data", k.data, Access::update, reals(k.type, k.count)); }
  KernelWork work() const { return {}; }
  std::string details() const { return format_text("{} {} by {}", {count, type, factor}); }
  bool operator==(const Scale&) const = default;
};

// out[o,c,i] = in[o,c,i] + bias[c]. A linear layer's bias has inner = 1.
struct AddChannels {
  static constexpr const char* name = "add_channels";
  static constexpr Category category = Category::elementwise;
  LineShape shape;
  Ref in, bias, out;

  static void operands(auto& k, auto&& visit) {
    visit("in", k.in, Access::read, reals(k.shape));
    visit("bias", k.bias, Access::read, reals(k.shape.type, k.shape.length));
    visit("out", k.out, Access::write, reals(k.shape));
  }
  std::pair<Ref, Ref> in_place() const { return {in, out}; }
  KernelWork work() const { return {}; }
  std::string details() const { return shape.details(); }
  bool operator==(const AddChannels&) const = default;
};

// Its own gradient. Element e of a sample is kept, and scaled by 1 / (1 - rate), when word e % 4 of
// random_words(*key, e / 4, step << 32 | the sample's position) is at least rate * 2^32, rounded down.
// A shard's sample is [rows, columns], and its element [r,c] is
// e = (*row_part * rows + r) * whole_columns + *column_part * columns + c.
struct Dropout {
  static constexpr const char* name = "dropout";
  static constexpr Category category = Category::elementwise;
  int64_t samples = 0, rows = 0, columns = 0, whole_columns = 0;
  float rate = 0;
  DType type{};
  Ref key, step;
  Ref positions;  // i32 [samples]: each sample's place in the global batch
  Ref row_part, column_part, in, out;

  // The same work in the longest rows whose elements are numbered consecutively.
  Dropout with_longest_rows() const {
    Dropout joined = *this;
    if (columns == whole_columns) joined.columns = joined.whole_columns = columns * std::exchange(joined.rows, 1);
    return joined;
  }

  static void operands(auto& k, auto&& visit) {
    visit("key", k.key, Access::read, scalars<uint64_t>);
    visit("step", k.step, Access::read, step_values);
    visit("positions", k.positions, Access::read, indices(k.samples));
    visit("row_part", k.row_part, Access::read, shard_position);
    visit("column_part", k.column_part, Access::read, shard_position);
    visit("in", k.in, Access::read, reals(k.type, k.samples * k.rows * k.columns));
    visit("out", k.out, Access::write, reals(k.type, k.samples * k.rows * k.columns));
  }
  std::pair<Ref, Ref> in_place() const { return {in, out}; }
  KernelWork work() const { return vector_work(80, samples * rows * columns); }
  std::string details() const {
    return format_text("{}x{}x{} {} rate={}", {samples, rows, columns, type, rate}) + text_if(row_part, " some rows") +
           (columns == whole_columns ? "" : format_text(" of {} columns", {whole_columns}));
  }
  bool operator==(const Dropout&) const = default;
};

}  // namespace tessera::kernels
