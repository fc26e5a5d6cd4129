#include <algorithm>

#include "cuda_attention.hpp"
#include "tessera/core/arithmetic.hpp"
#include "tessera/core/units.hpp"
#include "tessera/machine/delta_layout.hpp"
#include "tessera/machine/target.hpp"

namespace tessera {
namespace {

using namespace kernels;

constexpr int64_t float_bytes = size_of(DType::f32);
// Reductions leave one partial result for each block of threads, and this many blocks fill any current GPU.
constexpr int64_t most_partials = 1024;

// cuBLAS asks for 32 MiB on Hopper. It splits long sums there, so small matmuls have no use for it.
int64_t matmul_grant(const Matmul& k) {
  const double flops = 2 * static_cast<double>(k.m) * static_cast<double>(k.n) * static_cast<double>(k.k);
  return flops < 1e8 ? 0 : 32 * MiB;
}

// A card without 8-bit products widens a band of each factor's rows at a time, beside what cuBLAS takes.
int64_t fp8_matmul_grant(const Fp8Matmul& k) {
  const int64_t row_bytes = k.k * size_of(DType::bf16);
  const int64_t bands = std::min(2 * std::max(k.m, k.n) * row_bytes, std::max(192 * MiB, 2 * fp8_block * row_bytes));
  return bands + matmul_grant(k.widened());
}

int64_t partial_rows_grant(int64_t rows, int64_t row_bytes) {
  if (row_bytes == 0) return 0;
  return std::clamp<int64_t>(32 * MiB / row_bytes, 1, std::min(rows, most_partials)) * row_bytes;
}

int64_t column_sum_grant(int64_t rows, int64_t columns) {
  return partial_rows_grant(ceil_divide(rows, 32), columns * float_bytes);
}

// cuDNN's faster algorithms make transposed copies of their operands.
int64_t convolution_grant(const WindowShape& shape) {
  const int64_t elements = checked_add(checked_add(shape.x().elements(), shape.y().elements()), shape.weights());
  return std::clamp(checked_multiply(elements, 2 * size_of(shape.type)), MiB, 256 * MiB);
}

// One sum for each channel of each sample.
int64_t planes_grant(const LineShape& shape) { return shape.outer * shape.length * float_bytes; }

// In bf16, half of it holds fp32 copies of at least one sample.
int64_t weight_gradient_grant(WindowShape shape) {
  const int64_t sample_bytes =
      (shape.x().elements() + shape.y().elements()) / shape.samples * float_bytes + 2 * buffer_alignment;
  const bool widens = is_bf16(std::exchange(shape.type, DType::f32));
  return std::max({convolution_grant(shape), widens ? 2 * sample_bytes : 0, planes_grant(shape.y())});
}

// In bytes, for each kernel that takes a workspace.
struct GpuGrants {
  bool deterministic;

  int64_t of(const Attention& k) const { return attention_grant(k.geometry(), false, deterministic); }
  int64_t of(const AttentionBackward& k) const { return attention_grant(k.geometry(), true, deterministic); }
  static int64_t of(const DeltaRule& k) { return DeltaLayout::on_gpu(k.in.shape, false).floats * float_bytes; }
  static int64_t of(const DeltaRuleBackward& k) { return DeltaLayout::on_gpu(k.in.shape, true).floats * float_bytes; }
  static int64_t of(const CausalConvolutionBackward& k) {
    return k.window.elements() * float_bytes + column_sum_grant(k.window.tokens(), k.window.channels * k.window.taps);
  }
  static int64_t of(const Matmul& k) { return matmul_grant(k); }
  static int64_t of(const BatchedMatmul& k) { return matmul_grant(k.member(0)); }
  // For CUTLASS's description of each expert's product.
  static int64_t of(const GroupedMatmul& k) { return 64 * k.dispatch.experts; }
  static int64_t of(const SortChoices& k) { return k.dispatch.room() * size_of(DType::i32); }
  static int64_t of(const BatchSums& k) { return k.workspace_bytes(); }
  static int64_t of(const FusedMatmul& k) { return k.passing_bytes() + matmul_grant(k.product()); }
  static int64_t of(const Fp8Matmul& k) { return fp8_matmul_grant(k); }
  static int64_t of(const NormBackward& k) {
    return partial_rows_grant(k.rows, k.column_sums() * k.width * float_bytes);
  }
  static int64_t of(const ActivateBackward& k) {
    return k.dx_sums ? column_sum_grant(k.count / k.columns, k.columns) : 0;
  }
  static int64_t of(const ChannelSum& k) {
    return k.shape.inner == 1 ? column_sum_grant(k.shape.outer, k.shape.length) : planes_grant(k.shape);
  }
  static int64_t of(const Sum& k) { return partial_rows_grant(ceil_divide(k.count, 1024), size_of(DType::f64)); }
  static int64_t of(const HeadNormBackward& k) {
    return column_sum_grant(k.shape.tokens() * k.shape.heads, k.shape.head_width);
  }
  static int64_t of(const GroupNormBackward& k) { return 2 * planes_grant(k.shape); }
  static int64_t of(const Convolution& k) { return convolution_grant(k.shape); }
  static int64_t of(const ConvolutionInputGradient& k) { return convolution_grant(k.shape); }
  static int64_t of(const ConvolutionWeightGradient& k) { return weight_gradient_grant(k.shape); }
  static int64_t of(const Pooling&) { return 0; }
  static int64_t of(const PoolingBackward&) { return 0; }
};

}  // namespace

int64_t cuda_workspace_grant(const Kernel& kernel, const Target& target) {
  const auto bytes = [&]<class K>(const K& k) -> int64_t {
    if constexpr (TakesWorkspace<K>) return GpuGrants{target.deterministic}.of(k);
    return 0;
  };
  return std::visit(bytes, kernel);
}

}  // namespace tessera
