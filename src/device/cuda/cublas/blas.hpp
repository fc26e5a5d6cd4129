#pragma once

#include <memory>
#include <set>
#include <string>

#include "../runtime.hpp"
#include "gemm.hpp"

namespace tessera::cuda {

// cuBLASLt, with one algorithm for each layout. Sums are formed in fp32 throughout, and never in TF32.
class Blas {
 public:
  Blas();
  ~Blas();

  // False, with nothing queued, if cuBLASLt has no algorithm for it.
  bool multiply(const Gemm& gemm, cudaStream_t stream);
  // How many algorithms cuBLASLt suggests for the GEMM's layout. Until one is chosen, the first runs.
  int algorithms(const Gemm& gemm);
  // False, with nothing queued, if cuBLASLt refuses to run an algorithm that it suggested.
  bool try_algorithm(const Gemm& gemm, int algorithm, cudaStream_t stream);
  void choose(const Gemm& gemm, int algorithm);

  // As Device's. `avoid` forgets all choices.
  std::string path_of(const Gemm& gemm);
  void avoid(const std::set<std::string>& paths);
  // Takes algorithms that suit so many, or with 0 all. True if that is a change, and all choices are forgotten.
  bool target_multiprocessors(int count);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

size_t blas_version();

}  // namespace tessera::cuda
