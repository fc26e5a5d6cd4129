#pragma once

#include <functional>
#include <set>

#include "blas.hpp"
#include "tessera/kernels/kernel.hpp"

namespace tessera::cuda {

// Chooses each large GEMM's algorithm by timing those that cuBLASLt suggests. Timings vary from job to job, so a
// deterministic job admits only algorithms that give the very bits of the first on random operands: they differ in
// how they tile the result, and not in the order of any sum.
class GemmTuner {
 public:
  GemmTuner(Blas& blas, bool deterministic) : blas_(blas), deterministic_(deterministic) {}

  // Overwrites all of the kernel's operands.
  void tune(const Kernel& kernel, const Gemm& gemm, cudaStream_t stream);
  // Against the separate kernels. The two differ in their bits, so this only adds to `slow_paths`.
  using Launch = std::function<void(const Kernel&)>;
  void time_epilogue(const kernels::Matmul& kernel, cudaStream_t stream, const Launch& launch);
  const std::set<std::string>& slow_paths() const { return slow_paths_; }
  // For when the library has forgotten its choices.
  void forget() { tuned_.clear(); }

 private:
  Blas& blas_;
  bool deterministic_;
  std::set<GemmLayout> tuned_;
  std::set<std::string> slow_paths_;
};

}  // namespace tessera::cuda
