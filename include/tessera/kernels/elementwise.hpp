#pragma once

#include <utility>

#include "tessera/core/dtype.hpp"
#include "tessera/kernels/operand.hpp"
#include "tessera/kernels/step_values.hpp"

namespace tessera::kernels {

struct Zero {
  static constexpr const char* name = "zero";
  int64_t bytes = 0;
  Ref out;

  static void operands(auto& k, auto&& visit) { visit("out", k.out, Access::write, k.bytes); }
  bool operator==(const Zero&) const = default;
};

struct Convert {
  static constexpr const char* name = "convert";
  int64_t count = 0;
  DType in_type{}, out_type{};
  Ref in, out;

  static void operands(auto& k, auto&& visit) {
    visit("in", k.in, Access::read, k.count * size_of(k.in_type));
    visit("out", k.out, Access::write, k.count * size_of(k.out_type));
  }
  bool operator==(const Convert&) const = default;
};

// out = a + b, where only b has a type of its own.
struct Add {
  static constexpr const char* name = "add";
  int64_t count = 0;
  DType type{}, b_type{};
  Ref a, b, out;

  static void operands(auto& k, auto&& visit) {
    visit("a", k.a, Access::read, k.count * size_of(k.type));
    visit("b", k.b, Access::read, k.count * size_of(k.b_type));
    visit("out", k.out, Access::write, k.count * size_of(k.type));
  }
  std::pair<Ref, Ref> in_place() const { return {a, out}; }
  bool operator==(const Add&) const = default;
};

// out[r,c] = in[r,c] + row[c]
struct AddRow {
  static constexpr const char* name = "add_row";
  int64_t rows = 0, columns = 0;
  DType type{};
  Ref in, row, out;

  static void operands(auto& k, auto&& visit) {
    visit("in", k.in, Access::read, k.rows * k.columns * size_of(k.type));
    visit("row", k.row, Access::read, k.columns * size_of(k.type));
    visit("out", k.out, Access::write, k.rows * k.columns * size_of(k.type));
  }
  std::pair<Ref, Ref> in_place() const { return {in, out}; }
  bool operator==(const AddRow&) const = default;
};

// The tanh form.
struct Gelu {
  static constexpr const char* name = "gelu";
  int64_t count = 0;
  DType type{};
  Ref x, y;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, k.count * size_of(k.type));
    visit("y", k.y, Access::write, k.count * size_of(k.type));
  }
  std::pair<Ref, Ref> in_place() const { return {x, y}; }
  bool operator==(const Gelu&) const = default;
};

struct GeluBackward {
  static constexpr const char* name = "gelu_backward";
  int64_t count = 0;
  DType type{};
  Ref x, dy, dx;
  // Optional f32, added to: the column sums of dx before it is rounded, which are the gradient of a bias on x.
  Ref dx_sums;
  int64_t columns = 0;
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, k.count * size_of(k.type));
    visit("dy", k.dy, Access::read, k.count * size_of(k.type));
    visit("dx", k.dx, Access::write, k.count * size_of(k.type));
    visit("dx_sums", k.dx_sums, Access::update, k.columns * size_of(DType::f32));
  }
  std::pair<Ref, Ref> in_place() const { return {dy, dx}; }
  bool operator==(const GeluBackward&) const = default;
};

// y[r,c] = silu(x[r,c]) * x[r,width+c]
struct SwiGlu {
  static constexpr const char* name = "swiglu";
  int64_t rows = 0, width = 0;
  DType type{};
  Ref x, y;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, 2 * k.rows * k.width * size_of(k.type));
    visit("y", k.y, Access::write, k.rows * k.width * size_of(k.type));
  }
  bool operator==(const SwiGlu&) const = default;
};

struct SwiGluBackward {
  static constexpr const char* name = "swiglu_backward";
  int64_t rows = 0, width = 0;
  DType type{};
  Ref x, dy, dx;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, 2 * k.rows * k.width * size_of(k.type));
    visit("dy", k.dy, Access::read, k.rows * k.width * size_of(k.type));
    visit("dx", k.dx, Access::write, 2 * k.rows * k.width * size_of(k.type));
  }
  std::pair<Ref, Ref> in_place() const { return {x, dx}; }
  bool operator==(const SwiGluBackward&) const = default;
};

// Its own gradient. Element e of a sample is kept, and scaled by 1 / (1 - rate), when word e % 4 of
// random_words(*key, e / 4, step << 32 | the sample's position) is at least rate * 2^32, rounded down.
// A shard's sample is [rows, columns], and its element [r,c] is
// e = (*row_part * rows + r) * whole_columns + *column_part * columns + c.
struct Dropout {
  static constexpr const char* name = "dropout";
  int64_t samples = 0, rows = 0, columns = 0, whole_columns = 0;
  float rate = 0;
  DType type{};
  Ref key;        // uint64
  Ref step;       // StepValues
  Ref positions;  // i32 [samples]: each sample's place in the global batch
  Ref row_part, column_part;
  Ref in, out;

  // The same work in the longest rows whose elements are numbered consecutively.
  Dropout with_longest_rows() const {
    Dropout joined = *this;
    if (columns == whole_columns) joined.columns = joined.whole_columns = columns * std::exchange(joined.rows, 1);
    return joined;
  }

  static void operands(auto& k, auto&& visit) {
    visit("key", k.key, Access::read, int64_t{sizeof(uint64_t)});
    visit("step", k.step, Access::read, int64_t{sizeof(StepValues)});
    visit("positions", k.positions, Access::read, k.samples * size_of(DType::i32));
    visit("row_part", k.row_part, Access::read, size_of(DType::i32));
    visit("column_part", k.column_part, Access::read, size_of(DType::i32));
    visit("in", k.in, Access::read, k.samples * k.rows * k.columns * size_of(k.type));
    visit("out", k.out, Access::write, k.samples * k.rows * k.columns * size_of(k.type));
  }
  std::pair<Ref, Ref> in_place() const { return {in, out}; }
  bool operator==(const Dropout&) const = default;
};

// errors = predictions - values, or 0 in a sample whose target is `unscored`.
struct MeanSquaredError {
  static constexpr const char* name = "compare";
  int64_t samples = 0, width = 0;
  DType type{};
  Ref predictions;
  Ref values;              // f32
  Ref targets;             // i32 [samples]
  Ref errors;              // f32
  Ref step, dpredictions;  // Both or neither: StepValues, and 2 * errors * target_weight.

  static void operands(auto& k, auto&& visit) {
    visit("predictions", k.predictions, Access::read, k.samples * k.width * size_of(k.type));
    visit("values", k.values, Access::read, k.samples * k.width * size_of(DType::f32));
    visit("targets", k.targets, Access::read, k.samples * size_of(DType::i32));
    visit("errors", k.errors, Access::write, k.samples * k.width * size_of(DType::f32));
    visit("step", k.step, Access::read, int64_t{sizeof(StepValues)});
    visit("dpredictions", k.dpredictions, Access::write, k.samples * k.width * size_of(k.type));
  }
  bool operator==(const MeanSquaredError&) const = default;
};

}  // namespace tessera::kernels
