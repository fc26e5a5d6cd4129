#pragma once

#include <set>

#include "../trial.hpp"
#include "blas.hpp"

namespace tessera::cuda {

// Chooses each large GEMM's algorithm by timing those that cuBLASLt suggests. Timings vary from job to job, so a
// deterministic job admits only algorithms that give the very bits of the first on random operands: they differ in
// how they tile the result, and not in the order of any sum.
class GemmTuner {
 public:
  GemmTuner(Blas& blas, bool deterministic) : blas_(blas), deterministic_(deterministic) {}

  // As a Trial does, it overwrites all of the kernel's operands.
  void tune(const Kernel& kernel, const Gemm& gemm, cudaStream_t stream, const std::function<void()>& fill_saved = {});
  // Against the separate kernels. The two differ in their bits, so this only adds to `slow_paths`.
  void time_epilogue(const kernels::FusedMatmul& kernel, cudaStream_t stream, const Launch& launch);
  const std::set<std::string>& slow_paths() const { return slow_paths_; }
  // For when the library has forgotten its choices.
  void forget() { tuned_.clear(); }

 private:
  Blas& blas_;
  bool deterministic_;
  std::set<GemmLayout> tuned_, timed_;
  std::set<std::string> slow_paths_;
};

}  // namespace tessera::cuda
