#pragma once

#include "../runtime.hpp"
#include "tessera/kernels/sequences/experts.hpp"

// The experts' products on the tensor cores, with sizes that stay on the device. Without CUTLASS, a stub is linked.
namespace tessera::cuda {

// By which the check can rule them out.
inline constexpr const char* grouped_gemm_path = "CUTLASS's grouped products";

// They take bf16, in rows of whole 16 bytes.
bool suits_grouped_gemm(const kernels::GroupedMatmul& kernel);
void queue_grouped_gemm(const kernels::GroupedMatmul& kernel, int multiprocessors, cudaStream_t stream);

}  // namespace tessera::cuda
