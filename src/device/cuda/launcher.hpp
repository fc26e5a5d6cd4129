#pragma once

#include <span>

#include "attention/attention_tiles.hpp"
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

void run_in_tiles(const AttentionTiles& tiles, cudaStream_t stream, const AttentionTiles::Run& run_tile);

// It leaves indices as they are.
void fill_with_noise(void* data, const Elements& elements, uint64_t key, cudaStream_t stream);
// Fills `digest`, in device memory, with hashes that together cover the bytes.
void queue_digest(const void* data, int64_t bytes, std::span<uint32_t> digest, cudaStream_t stream);

}  // namespace tessera::cuda
