#include "grouped_gemm.hpp"

namespace tessera::cuda {

bool suits_grouped_gemm(const kernels::GroupedMatmul&) { return false; }
void queue_grouped_gemm(const kernels::GroupedMatmul&, int, cudaStream_t) {}

}  // namespace tessera::cuda
