// Ampere's instructions, which every later card has too.
#include "grouped_gemm.hpp"

// These come last, since they turn some warnings into errors for all that follows.
#include <cutlass/gemm/device/gemm_grouped.h>
#include <cutlass/gemm/kernel/default_gemm_grouped.h>

namespace tessera::cuda {
namespace {

using cutlass::gemm::GemmCoord;
using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
using Narrow = cutlass::bfloat16_t;

constexpr int access_bytes = 16, narrow_access = access_bytes / sizeof(Narrow);

// CUTLASS's arrays, one after another in the workspace.
template <class Out>
struct Problems {
  Narrow **a, **b;
  Out** c;
  int64_t *a_pitch, *b_pitch, *c_pitch;
  GemmCoord* sizes;

  Problems(void* workspace, int64_t count)
      : a(static_cast<Narrow**>(workspace)),
        b(a + count),
        c(reinterpret_cast<Out**>(b + count)),
        a_pitch(reinterpret_cast<int64_t*>(c + count)),
        b_pitch(a_pitch + count),
        c_pitch(b_pitch + count),
        sizes(reinterpret_cast<GemmCoord*>(c_pitch + count)) {}
};

// An expert without rows gets a problem without tiles.
template <class Out>
__global__ void describe_problems(kernels::GroupedMatmul k, Problems<Out> all) {
  for (int64_t expert = threadIdx.x; expert < k.dispatch.experts; expert += blockDim.x) {
    const kernels::Matmul p = k.member(expert);
    all.sizes[expert] = GemmCoord(p.k == 0 ? 0 : static_cast<int>(p.m), static_cast<int>(p.n), static_cast<int>(p.k));
    all.a[expert] = p.a.as<Narrow>();
    all.b[expert] = p.b.as<Narrow>();
    all.c[expert] = p.c.as<Out>();
    all.a_pitch[expert] = p.a_transposed ? p.m : p.k;
    all.b_pitch[expert] = p.b_transposed ? p.k : p.n;
    all.c_pitch[expert] = p.n;
  }
}

template <class LayoutA, class LayoutB, class Out>
void queue(const kernels::GroupedMatmul& k, int multiprocessors, cudaStream_t stream) {
  using Epilogue = cutlass::epilogue::thread::LinearCombination<Out, access_bytes / sizeof(Out), float, float>;
  using Kernel = typename cutlass::gemm::kernel::DefaultGemmGrouped<
      Narrow, LayoutA, cutlass::ComplexTransform::kNone, narrow_access, Narrow, LayoutB,
      cutlass::ComplexTransform::kNone, narrow_access, Out, RowMajor, float, cutlass::arch::OpClassTensorOp,
      cutlass::arch::Sm80, GemmShape<128, 128, 32>, GemmShape<64, 64, 32>, GemmShape<16, 8, 16>, Epilogue,
      cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, 4,
      cutlass::gemm::kernel::GroupScheduleMode::kDeviceOnly>::GemmKernel;
  using Device = cutlass::gemm::device::GemmGrouped<Kernel>;
  const Problems<Out> all(k.workspace.memory.address, k.dispatch.experts);
  describe_problems<<<1, 128, 0, stream>>>(k, all);
  check(cudaGetLastError(), "describing the experts' products");
  const typename Epilogue::Params factors(1, k.result == kernels::GroupedMatmul::Result::weight ? 1 : 0);
  // Two blocks fit a multiprocessor, and each takes tiles in turn.
  const typename Device::Arguments arguments(all.sizes, static_cast<int>(k.dispatch.experts), 2 * multiprocessors,
                                             factors, all.a, all.b, all.c, all.c, all.a_pitch, all.b_pitch, all.c_pitch,
                                             all.c_pitch);
  Device gemm;
  if (gemm.initialize(arguments, nullptr, stream) != cutlass::Status::kSuccess ||
      gemm.run(stream) != cutlass::Status::kSuccess)
    check(cudaErrorLaunchFailure, "launching the experts' products");
}

}  // namespace

bool suits_grouped_gemm(const kernels::GroupedMatmul& k) {
  const auto is_aligned = [](const Ref& operand) {
    return reinterpret_cast<uintptr_t>(operand.address) % access_bytes == 0;
  };
  return k.type == DType::bf16 && k.in % narrow_access == 0 && k.out % narrow_access == 0 && is_aligned(k.x) &&
         is_aligned(k.weight) && is_aligned(k.y);
}

void queue_grouped_gemm(const kernels::GroupedMatmul& k, int multiprocessors, cudaStream_t stream) {
  switch (k.result) {
    case kernels::GroupedMatmul::Result::y: return queue<RowMajor, ColumnMajor, Narrow>(k, multiprocessors, stream);
    case kernels::GroupedMatmul::Result::x: return queue<RowMajor, RowMajor, Narrow>(k, multiprocessors, stream);
    case kernels::GroupedMatmul::Result::weight: return queue<ColumnMajor, RowMajor, float>(k, multiprocessors, stream);
  }
}

}  // namespace tessera::cuda
