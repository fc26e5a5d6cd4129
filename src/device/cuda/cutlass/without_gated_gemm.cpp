#include "gated_gemm.hpp"

namespace tessera::cuda {

bool queue_gated_gemm(const GatedGemm&, int, cudaStream_t) { return false; }

}  // namespace tessera::cuda
