#pragma once

#include "tessera/kernels/matmul.hpp"

// Operands are aligned to 16 bytes.
namespace tessera::kernels {

constexpr const char* scales_name(Fp8Scales scales) {
  return scales == Fp8Scales::strips ? "strips" : scales == Fp8Scales::tiles ? "tiles" : "tensor";
}

// Rounds a bf16 matrix to 8 bits. A block's scale is the least that keeps its values within fp8_largest, and a whole
// tensor's is the range's. The transposed copy is rounded from the values of the other one, so it is the same whichever
// kernel wrote those.
struct Quantize {
  static constexpr const char* name = "quantize";
  static constexpr Category category = Category::elementwise;

  enum class Source : uint8_t {
    plain,            // x
    swiglu,           // What SwiGlu gives for x.
    swiglu_gradient,  // What SwiGluBackward gives for x and dy.
    rounded,          // by_rows, which is then an input.
  };

  Fp8Matrix matrix;
  Source source{};
  Ref x, dy;
  Ref by_rows, by_columns;  // At least one.
  Ref wide;                 // Optional: SwiGLU's result or gradient as bf16.
  Ref range;                // For Fp8Scales::tensor, unless the values are rounded already.

  static void operands(auto& k, auto&& visit) {
    const int64_t count = k.matrix.rows * k.matrix.columns;
    visit("x", k.x, Access::read, reals(DType::bf16, k.source == Source::swiglu ? 2 * count : count));
    visit("dy", k.dy, Access::read, reals(DType::bf16, count / 2));
    visit("by_rows", k.by_rows, k.source == Source::rounded ? Access::read : Access::write, fp8_elements(k.matrix));
    visit("by_columns", k.by_columns, Access::write, fp8_elements(k.matrix.transposed()));
    visit("wide", k.wide, Access::write, reals(DType::bf16, count));
    visit("range", k.range, Access::update, fp8_range);
  }
  KernelWork work() const {
    const int64_t own = source == Source::swiglu ? 35 : source == Source::swiglu_gradient ? 18 : 0;
    return vector_work(own + (by_columns ? 40 : 15), matrix.rows * matrix.columns);
  }
  std::string details() const {
    return format_text("{}x{} {}", {matrix.rows, matrix.columns, scales_name(matrix.scales)}) +
           text_if(source == Source::swiglu, " swiglu") +
           text_if(source == Source::swiglu_gradient, " swiglu_backward") +
           text_if(by_rows, source == Source::rounded ? " from rows" : " rows") + text_if(by_columns, " columns") +
           text_if(wide, " wide");
  }
  bool operator==(const Quantize&) const = default;
};

// Where a kernel that works on whole rows also leaves its bf16 result as Quantize would.
struct Fp8Rows {
  Ref by_rows;
  Ref range;  // Without it, the scales are by strips.

  TESSERA_SHARED Fp8Matrix matrix(int64_t rows, int64_t columns) const {
    return {rows, columns, range ? Fp8Scales::tensor : Fp8Scales::strips};
  }
  static void operands(auto& own, int64_t rows, int64_t columns, auto&& visit) {
    visit("by_rows", own.by_rows, Access::write, fp8_elements(own.matrix(rows, columns)));
    visit("range", own.range, Access::update, fp8_range);
  }
  const char* details() const { return range ? " fp8 tensor" : text_if(by_rows, " fp8 strips"); }
  bool operator==(const Fp8Rows&) const = default;
};

// c[m,n] = a[m,k] b[n,k]^T + bias[n], or c += the product. Either both factors have one scale, or a has strips.
struct Fp8Matmul {
  static constexpr const char* name = "fp8_matmul";
  static constexpr Category category = Category::matmul;
  int64_t m = 0, n = 0, k = 0;
  Fp8Scales b_scales{};
  bool accumulate = false;  // Then c is f32, and otherwise bf16.
  Ref a, b;
  Ref bias;  // Optional, without `accumulate`.
  Ref c;
  Workspace workspace;

  Fp8Matrix matrix_a() const { return {m, k, b_scales == Fp8Scales::tensor ? b_scales : Fp8Scales::strips}; }
  Fp8Matrix matrix_b() const { return {n, k, b_scales}; }
  DType out_type() const { return accumulate ? DType::f32 : DType::bf16; }

  static void operands(auto& k, auto&& visit) {
    visit("a", k.a, Access::read, fp8_elements(k.matrix_a()));
    visit("b", k.b, Access::read, fp8_elements(k.matrix_b()));
    visit("bias", k.bias, Access::read, reals(DType::bf16, k.n));
    visit("c", k.c, k.accumulate ? Access::update : Access::write, reals(k.out_type(), k.m * k.n));
  }
  KernelWork work() const {
    return {.matmul_operations = 2 * static_cast<double>(m * n) * static_cast<double>(k), .matmul_type = DType::e4m3};
  }
  std::string details() const {
    return format_text("m={} n={} k={} {}", {m, n, k, scales_name(b_scales)}) + text_if(bias, " bias") +
           text_if(accumulate, " accumulate");
  }
  // The same product on bf16 copies of the factors, for hardware that cannot multiply 8-bit ones.
  Matmul widened(Ref wide_a = {}, Ref wide_b = {}) const {
    return {.m = m,
            .n = n,
            .k = k,
            .b_transposed = true,
            .accumulate = accumulate,
            .in_type = DType::bf16,
            .out_type = out_type(),
            .a = wide_a,
            .b = wide_b,
            .bias = bias,
            .c = c};
  }
  bool operator==(const Fp8Matmul&) const = default;
};

}  // namespace tessera::kernels
