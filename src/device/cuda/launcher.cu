#include "kernels/all.hpp"
#include "kernels/sequences/attention_tiles.hpp"
#include "kernels/sequences/documents.hpp"
#include "kernels/trial.hpp"
#include "launcher.hpp"

namespace tessera::cuda {
namespace {

// The shared memory that a kernel may use without opting in.
constexpr int default_shared_bytes = 48 * 1024;

template <class Functor>
__global__ void __launch_bounds__(Functor::most_threads, 1) enter(const __grid_constant__ Functor functor) {
  functor();
}

template <class Functor>
void queue(const Functor& functor, const Grid& grid, cudaStream_t stream) {
  if (grid.blocks > INT32_MAX) check(cudaErrorInvalidConfiguration, "launching more than 2^31 blocks of threads");
  enter<<<static_cast<unsigned>(grid.blocks), grid.threads, grid.shared_bytes, stream>>>(functor);
  check(cudaGetLastError(), "launching a kernel");
}

// Enough for `map`, and for zeroing.
struct PlainLauncher {
  cudaStream_t stream;

  template <class Functor>
  void launch(const Functor& functor, const Grid& grid) {
    queue(functor, grid, stream);
  }
  void zero(void* address, int64_t bytes) { check(cudaMemsetAsync(address, 0, bytes, stream), "zeroing memory"); }
};

struct GpuLauncher : PlainLauncher {
  const GpuLimits& limits;
  Blas& blas;
  CudnnWindows& cudnn;

  template <class Functor>
  void launch(const Functor& functor, const Grid& grid) {
    if (grid.shared_bytes > default_shared_bytes) {
      static const cudaError_t raised =
          cudaFuncSetAttribute(enter<Functor>, cudaFuncAttributeMaxDynamicSharedMemorySize, limits.shared_bytes);
      check(raised, "allowing a kernel more shared memory");
    }
    queue(functor, grid, stream);
  }

  template <class Functor>
  int64_t resident_blocks(const Functor&, const Grid& grid) const {
    int each = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, enter<Functor>, grid.threads, grid.shared_bytes),
          "asking for a kernel's occupancy");
    return int64_t{each} * limits.multiprocessors;
  }

  int64_t shared_bytes_limit() const { return limits.shared_bytes; }
  bool multiply(const Gemm& gemm) { return blas.multiply(gemm, stream); }
  bool windows(const WindowCall& call) { return cudnn.run(call, stream); }
};

}  // namespace

void launch_on_gpu(const Kernel& kernel, cudaStream_t stream, const GpuLimits& limits, Blas& blas,
                   CudnnWindows& cudnn) {
  GpuLauncher launcher{{stream}, limits, blas, cudnn};
  run_kernel(kernel, launcher);
}

void fill_document_tables(const kernels::AttentionGeometry& geometry, std::span<const DocumentTable> tables,
                          cudaStream_t stream) {
  PlainLauncher launcher{stream};
  fill_document_tables(launcher, geometry.shape, geometry.form.positions.as<int32_t>(), tables);
}

void fill_with_noise(void* data, const Elements& elements, uint64_t key, cudaStream_t stream) {
  PlainLauncher launcher{stream};
  if (elements.content == Content::real) fill_with_noise(launcher, data, elements.type, elements.count, key);
  if (elements.content == Content::fp8)
    map_range<1>(launcher, Fp8NoiseBody{elements.matrix, data, key},
                 {0, elements.matrix.rows * elements.matrix.columns});
}

void run_in_tiles(const AttentionTiles& tiles, cudaStream_t stream, const AttentionTiles::Run& run_tile) {
  PlainLauncher launcher{stream};
  run_in_tiles(launcher, tiles, run_tile);
}

void queue_digest(const void* data, int64_t bytes, std::span<uint32_t> digest, cudaStream_t stream) {
  PlainLauncher launcher{stream};
  const DigestBody body{static_cast<const uint16_t*>(data), bytes / 2, digest.data(), std::ssize(digest)};
  map_range<1>(launcher, body, {0, body.lanes});
}

}  // namespace tessera::cuda
