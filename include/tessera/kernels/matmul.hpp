#pragma once

#include "tessera/kernels/description.hpp"

namespace tessera::kernels {

// c[m,n] = a[m,k] b[k,n] + bias[n], or c += a b. Sums are formed in fp32.
// Matrices are dense and row-major; a transposed one is stored as a[k,m] or b[n,k].
// Types are f32 to f32, bf16 to bf16 and bf16 to f32. Only an f32 result accumulates, and then without a bias.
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

  static void operands(auto& k, auto&& visit) {
    visit("a", k.a, Access::read, reals(k.in_type, k.m * k.k));
    visit("b", k.b, Access::read, reals(k.in_type, k.k * k.n));
    visit("bias", k.bias, Access::read, reals(k.out_type, k.n));
    visit("c", k.c, k.accumulate ? Access::update : Access::write, reals(k.out_type, k.m * k.n));
  }
  KernelWork work() const {
    return {.matmul_operations = 2 * static_cast<double>(m * n) * static_cast<double>(k), .matmul_type = in_type};
  }
  std::string details() const {
    return format_text("{}{} m={} n={} k={} {} to {}",
                       {a_transposed ? "T" : "N", b_transposed ? "T" : "N", m, n, k, in_type, out_type}) +
           text_if(bias, " bias") + text_if(accumulate, " accumulate");
  }
  bool operator==(const Matmul&) const = default;
};

}  // namespace tessera::kernels
