#pragma once

#include <set>

#include "blas.hpp"

namespace tessera::cuda {

// Chooses each large GEMM's algorithm by timing those that cuBLASLt suggests. Timings vary from job to job, so a
// deterministic job admits only algorithms that give the very bits of the first on random operands: they differ in
// how they tile the result, and not in the order of any sum.
class GemmTuner {
 public:
  GemmTuner(Blas& blas, bool deterministic) : blas_(blas), deterministic_(deterministic) {}

  // Overwrites all of the kernel's operands.
  void tune(const kernels::Matmul& kernel, cudaStream_t stream);
  // For when the library has forgotten its choices.
  void forget() { tuned_.clear(); }

 private:
  Blas& blas_;
  bool deterministic_;
  std::set<GemmLayout> tuned_;
};

}  // namespace tessera::cuda
