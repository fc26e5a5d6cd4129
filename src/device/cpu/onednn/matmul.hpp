#pragma once

#include <memory>

#include "tessera/kernels/matmul.hpp"

namespace tessera::cpu {

bool processor_multiplies_bf16();
bool processor_has_amx();

// Matmuls through oneDNN's matmul primitives, which take bf16 as it is. One primitive is kept for each shape.
class OneDnnMatmuls {
 public:
  OneDnnMatmuls();
  ~OneDnnMatmuls();

  // False where oneDNN has only its reference code for this matmul, or needs more than the matmul's workspace.
  bool prepare(const kernels::Matmul& matmul);
  // Only after `prepare` has returned true.
  void run(const kernels::Matmul& matmul);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tessera::cpu
