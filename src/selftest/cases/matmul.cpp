#include <array>

#include "checks.hpp"

namespace tessera::check {

using namespace kernels;

Matmul forward_matmul(int64_t tokens, int64_t inputs, int64_t outputs, DType type, Ref bias) {
  return with_operands(Matmul{.m = tokens,
                              .n = outputs,
                              .k = inputs,
                              .b_transposed = true,
                              .in_type = type,
                              .out_type = type,
                              .bias = bias,
                              .targets = omitted});
}

Matmul input_gradient_matmul(int64_t tokens, int64_t inputs, int64_t outputs, DType type) {
  return with_operands(Matmul{
      .m = tokens, .n = inputs, .k = outputs, .in_type = type, .out_type = type, .bias = omitted, .targets = omitted});
}

Matmul weight_gradient_matmul(int64_t tokens, int64_t inputs, int64_t outputs, DType type) {
  return with_operands(Matmul{.m = outputs,
                              .n = inputs,
                              .k = tokens,
                              .a_transposed = true,
                              .accumulate = true,
                              .in_type = type,
                              .out_type = DType::f32,
                              .bias = omitted,
                              .targets = omitted});
}

Kernels fused_matmuls(int64_t tokens, int64_t width, int64_t hidden, bool gated) {
  using enum FusedMatmul::Epilogue;
  const Ref bias = present_if(!gated);
  return each_with_operands(
      FusedMatmul{.m = tokens,
                  .n = (gated ? 2 : 1) * hidden,
                  .k = width,
                  .b_transposed = gated,
                  .epilogue = gated ? swiglu : gelu,
                  .bias = bias},
      FusedMatmul{.m = tokens, .n = width, .k = hidden, .b_transposed = gated, .epilogue = residual, .bias = bias},
      FusedMatmul{.m = tokens,
                  .n = hidden,
                  .k = width,
                  .b_transposed = !gated,
                  .epilogue = gated ? swiglu_gradient : gelu_gradient,
                  .bias = omitted});
}

namespace {

void add_fused_matmuls(Cases& cases) {
  for (const bool gated : {false, true}) {
    add(cases, fused_matmuls(1, 5, 13, gated));
    add(cases, fused_matmuls(136, 64, 264, gated), 0.4);
    add_unaligned(cases, fused_matmuls(32, 8, 48, gated));
  }
}

// An epilogue may skip the product's rounding, or find it one step apart, and a gate multiplies two of those.
Tolerance fused_matmul_tolerance(const FusedMatmul& k, const KernelCase&, DType) {
  const Tolerance sum = sum_tolerance(DType::bf16, k.k, DType::bf16);
  return {2 * sum.norm, 2 * sum.element};
}

void add_matmuls_of(Cases& cases, DType in, DType out) {
  using Dimensions = std::array<int64_t, 3>;
  for (const auto& [m, n, k] :
       {Dimensions{1, 9, 1}, {5, 1, 11}, {7, 13, 5}, {20, 12, 36}, {32, 48, 64}, {67, 131, 259}}) {
    for (const int form : {0, 1, 2, 3}) {
      const Matmul plain = with_operands(Matmul{.m = m,
                                                .n = n,
                                                .k = k,
                                                .a_transposed = form / 2 == 1,
                                                .b_transposed = form % 2 == 1,
                                                .in_type = in,
                                                .out_type = out,
                                                .bias = omitted,
                                                .targets = omitted});
      Matmul biased = plain, accumulating = plain;
      biased.bias = present;
      accumulating.accumulate = true;
      add(cases, plain);
      add(cases, biased);
      add(cases, accumulating);
      Matmul columns = accumulating;
      columns.a_pitch = plain.stored_a().columns + (m == 7 ? 3 : 8);
      columns.b_pitch = plain.stored_b().columns + 16;
      columns.c_pitch = n + (form == 0 ? 1 : 24);
      if (m > 5) add(cases, columns);
      Matmul scored = form == 2 ? accumulating : plain;
      scored.targets = present;
      if (m > 1) add(cases, scored);
      if (m == 32 && form == 1) add_unaligned(cases, biased);
      if (m == 32 && form == 2 && out == DType::f32) add_unaligned(cases, accumulating);
    }
  }
}

void add_matmuls(Cases& cases) {
  add_matmuls_of(cases, DType::f32, DType::f32);
  add_matmuls_of(cases, DType::bf16, DType::bf16);
  add_matmuls_of(cases, DType::bf16, DType::f32);
}

void add_batched_matmuls(Cases& cases, DType type) {
  for (int form = 0; form < 8; ++form) {
    for (const auto& [batch, m, n, k] : {std::array<int64_t, 4>{1, 5, 3, 7}, {7, 13, 9, 34}, {3, 70, 130, 301}}) {
      add(cases, with_operands(BatchedMatmul{batch, m, n, k, (form & 1) != 0, (form & 2) != 0, (form & 4) != 0, type}));
    }
  }
  add_unaligned(cases, with_operands(BatchedMatmul{.batch = 3, .m = 8, .n = 16, .k = 16, .type = type}));
}

Tolerance batched_tolerance(const BatchedMatmul& k, const KernelCase&, DType output) {
  return sum_tolerance(output, k.k, k.type);
}

// A third of a's rows have targets, or none of a few.
void leave_rows_unscored(const Matmul& k) {
  if (!k.targets) return;
  const auto [rows, columns, pitch] = k.stored_a();
  const HostArray a(k.a, k.in_type);
  for (int64_t row = rows < 8 ? 0 : rows / 3; row < rows; ++row) {
    k.targets.as<int32_t>()[row] = unscored;
    for (int64_t column = 0; column < columns; ++column) a.set(row * pitch + column, 0);
  }
}

Tolerance matmul_tolerance(const Matmul& k, const KernelCase&, DType output) {
  return sum_tolerance(output, k.k, k.in_type);
}

}  // namespace

Checks<Matmul> checks(const Matmul&) {
  return {.add_cases = add_matmuls, .fill_saved = leave_rows_unscored, .tolerance = matmul_tolerance};
}

Checks<BatchedMatmul> checks(const BatchedMatmul&) {
  return {.add_cases = in_each_type<add_batched_matmuls>, .tolerance = batched_tolerance};
}

Checks<FusedMatmul> checks(const FusedMatmul&) {
  return {.add_cases = add_fused_matmuls, .tolerance = fused_matmul_tolerance};
}

}  // namespace tessera::check
