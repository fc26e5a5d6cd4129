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
                              .targets = omitted, .before_gelu = omitted});
}

Matmul input_gradient_matmul(int64_t tokens, int64_t inputs, int64_t outputs, DType type) {
  return with_operands(Matmul{
      .m = tokens, .n = inputs, .k = outputs, .in_type = type, .out_type = type, .bias = omitted, .targets = omitted, .before_gelu = omitted});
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
                              .targets = omitted, .before_gelu = omitted});
}

Kernels gelu_matmuls(int64_t tokens, int64_t inputs, int64_t outputs) {
  Matmul forward = forward_matmul(tokens, inputs, outputs, DType::bf16, present);
  Matmul backward = input_gradient_matmul(tokens, outputs, inputs, DType::bf16);
  forward.epilogue = Matmul::Epilogue::gelu;
  backward.epilogue = Matmul::Epilogue::gelu_gradient;
  forward.before_gelu = backward.before_gelu = present;
  return {forward, backward};
}

namespace {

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
                                                .targets = omitted, .before_gelu = omitted});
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
  add(cases, gelu_matmuls(7, 5, 13));
  add(cases, gelu_matmuls(136, 64, 264), 0.4);
  add_unaligned(cases, gelu_matmuls(32, 8, 48));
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
  const Tolerance sum = sum_tolerance(output, k.k, k.in_type);
  // An epilogue may skip the rounding between the sum and GELU.
  return k.before_gelu ? Tolerance{2 * sum.norm, 2 * sum.element} : sum;
}

}  // namespace

Checks<Matmul> checks(const Matmul&) {
  return {.add_cases = add_matmuls, .fill_saved = leave_rows_unscored, .tolerance = matmul_tolerance};
}

}  // namespace tessera::check
