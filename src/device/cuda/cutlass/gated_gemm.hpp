#pragma once

#include "../runtime.hpp"
#include "tessera/core/dtype.hpp"

// GEMMs with SwiGLU in their epilogue, which cuBLASLt lacks. Without CUTLASS, a stub is linked that refuses them.
namespace tessera::cuda {

// All are row-major. A row of `both` has n gates and then n values.
struct GatedGemm {
  // Forward, a[m,k] b[n,k]^T gives the values of `both`, whose gates are there already, and `out` is their SwiGLU.
  // Backward, a[m,k] b[k,n] is the gradient of that, and `out` is the gradient of `both`, which it may overwrite.
  bool backward = false;
  int64_t m = 0, n = 0, k = 0;
  BFloat16 *a = nullptr, *b = nullptr, *both = nullptr, *out = nullptr;
};

// Only for sm_90. False, with nothing queued, if CUTLASS cannot take the operands.
bool queue_gated_gemm(const GatedGemm& gemm, int multiprocessors, cudaStream_t stream);

}  // namespace tessera::cuda
