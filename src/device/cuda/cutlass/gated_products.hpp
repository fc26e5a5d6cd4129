#pragma once

#include <map>

#include "../cublas/gemm_tuner.hpp"

namespace tessera::cuda {

// Decides, once for each shape, whether SwiGLU runs in CUTLASS's epilogue. It must give the very bits of the separate
// kernels in less time, so the choice changes no result.
class GatedProducts {
 public:
  GatedProducts(Blas& blas, GemmTuner& tuner, int capability) : blas_(blas), tuner_(tuner), usable_(capability == 90) {}

  // False, with nothing queued, for a kernel that must run as two.
  bool launch(const Kernel& kernel, cudaStream_t stream);
  // Overwrites the operands.
  void prepare(const kernels::FusedMatmul& kernel, cudaStream_t stream, const Launch& launch_apart);
  bool is_admitted(const kernels::FusedMatmul& kernel) const;
  // Forgets the choices, for which cuBLASLt's were the yardstick.
  void reset(int multiprocessors);

 private:
  bool run(const kernels::FusedMatmul& kernel, cudaStream_t stream);

  Blas& blas_;
  GemmTuner& tuner_;
  bool usable_;
  int multiprocessors_ = 0;
  std::map<std::array<int64_t, 4>, bool> admitted_;
};

}  // namespace tessera::cuda
