#pragma once

#include <span>

#include "attention/documents.hpp"
#include "cublas/blas.hpp"
#include "cudnn/cudnn_windows.hpp"
#include "runtime.hpp"
#include "tessera/kernels/kernel.hpp"

namespace tessera::cuda {

struct GpuLimits {
  int multiprocessors = 0;
  int shared_bytes = 0;  // The most that one block may have.
};

// Queues any kernel, with attention on the blocked path.
void launch_on_gpu(const Kernel& kernel, cudaStream_t stream, const GpuLimits& limits, Blas& blas, CudnnWindows& cudnn);

void fill_document_tables(const kernels::AttentionGeometry& geometry, std::span<const DocumentTable> tables,
                          cudaStream_t stream);

void fill_with_noise(void* data, DType type, int64_t count, uint64_t key, cudaStream_t stream);
// Fills `digest`, in device memory, with hashes that together cover the bytes.
void queue_digest(const void* data, int64_t bytes, std::span<uint32_t> digest, cudaStream_t stream);

}  // namespace tessera::cuda
