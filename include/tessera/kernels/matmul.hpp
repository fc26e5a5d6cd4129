#pragma once

#include "tessera/kernels/activation.hpp"

namespace tessera::kernels {

// c[m,n] = a[m,k] b[k,n] + bias[n], or c += a b. Sums are formed in fp32.
// Matrices are row-major; a transposed one is stored as a[k,m] or b[n,k].
// Types are f32 to f32, bf16 to bf16 and bf16 to f32. A result that accumulates has no bias.
struct Matmul {
  static constexpr const char* name = "matmul";
  static constexpr Category category = Category::matmul;
  int64_t m = 0, n = 0, k = 0;
  bool a_transposed = false, b_transposed = false, accumulate = false;
  DType in_type{}, out_type{};
  Ref a, b;
  Ref bias;  // Optional, of out_type.
  Ref c;
  Workspace workspace;
  // For some columns of a wider matrix: the elements from one stored row to the next. Such a c must accumulate.
  int64_t a_pitch = 0, b_pitch = 0, c_pitch = 0;
  // Optional i32, one for each stored row of a. The rows after the last that is not `unscored` are promised to be zero,
  // so a back end may leave them out.
  Ref targets;
  // For a dense result that does not accumulate, with the tanh form of GELU. `gelu` leaves the sum in `before_gelu`,
  // and its GELU in c. `gelu_gradient` multiplies the sum by GELU's slope at `before_gelu`.
  enum class Epilogue : uint8_t { none, gelu, gelu_gradient };
  Epilogue epilogue{};
  Ref before_gelu;

  // As it is stored.
  struct Factor {
    int64_t rows, columns, pitch;
    int64_t extent() const { return (rows - 1) * pitch + columns; }
  };
  static Factor stored(int64_t rows, int64_t columns, bool transposed, int64_t pitch) {
    if (transposed) std::swap(rows, columns);
    return {rows, columns, pitch > 0 ? pitch : columns};
  }
  Factor stored_a() const { return stored(m, k, a_transposed, a_pitch); }
  Factor stored_b() const { return stored(k, n, b_transposed, b_pitch); }
  Factor stored_c() const { return stored(m, n, false, c_pitch); }
  bool dense() const { return a_pitch == 0 && b_pitch == 0 && c_pitch == 0; }

  // Those two as separate kernels: the product, and then one of the others.
  Matmul without_epilogue() const {
    Matmul plain = *this;
    if (epilogue == Epilogue::gelu) plain.c = before_gelu;
    plain.epilogue = Epilogue::none;
    plain.before_gelu = {};
    return plain;
  }
  template <class Run>
  void run_epilogue(Run run) const {
    constexpr auto gelu = ActivationFunction::gelu_tanh;
    if (epilogue == Epilogue::gelu) run(Activate{gelu, m * n, out_type, before_gelu, c});
    if (epilogue == Epilogue::gelu_gradient) run(ActivateBackward{gelu, m * n, out_type, before_gelu, c, c});
  }

  static void operands(auto& k, auto&& visit) {
    visit("a", k.a, Access::read, reals(k.in_type, k.stored_a().extent()));
    visit("b", k.b, Access::read, reals(k.in_type, k.stored_b().extent()));
    visit("targets", k.targets, Access::read, indices(k.stored_a().rows, 1));
    visit("bias", k.bias, Access::read, reals(k.out_type, k.n));
    visit("c", k.c, k.accumulate ? Access::update : Access::write, reals(k.out_type, k.stored_c().extent()));
    visit("before_gelu", k.before_gelu, k.epilogue == Epilogue::gelu ? Access::write : Access::read, reals(k.out_type, k.m * k.n));
  }
  KernelWork work() const {
    KernelWork own{.matmul_operations = 2 * static_cast<double>(m * n) * static_cast<double>(k),
                   .matmul_type = in_type};
    if (dense()) return own;
    Matmul touched = *this;
    touched.a_pitch = touched.b_pitch = touched.c_pitch = 0;
    own.traffic = operand_traffic(touched);
    return own;
  }
  std::string details() const {
    return format_text("{}{} m={} n={} k={} {} to {}",
                       {a_transposed ? "T" : "N", b_transposed ? "T" : "N", m, n, k, in_type, out_type}) +
           text_if(bias, " bias") + text_if(accumulate, " accumulate") + text_if(targets, " scored") +
 text_if(epilogue == Epilogue::gelu, " gelu") + text_if(epilogue == Epilogue::gelu_gradient, " gelu_backward") +
           (dense() ? "" : format_text(" pitches={},{},{}", {a_pitch, b_pitch, c_pitch}));
  }
  bool operator==(const Matmul&) const = default;
};

}  // namespace tessera::kernels
