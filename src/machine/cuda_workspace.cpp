#include <algorithm>

#include "tessera/core/arithmetic.hpp"
#include "tessera/core/units.hpp"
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

int64_t partial_rows_grant(int64_t rows, int64_t row_bytes) {
  if (row_bytes == 0) return 0;
  return std::clamp<int64_t>(32 * MiB / row_bytes, 1, std::min(rows, most_partials)) * row_bytes;
}

int64_t column_sum_grant(int64_t rows, int64_t columns) {
  return partial_rows_grant(ceil_divide(rows, 32), columns * float_bytes);
}

// The blocked path takes up to 256 queries of one head at a time, in as many samples as fit. Forward, it holds scores
// and probabilities. Backward, it also holds their gradients, and fp32 sums for a key head and a value head.
int64_t blocked_grant(const AttentionGeometry& geometry, bool backward) {
  const AttentionShape& shape = geometry.shape;
  const int64_t query_bytes = round_up(geometry.keys(), 8) * (float_bytes + size_of(shape.type)) * (backward ? 2 : 1);
  const int64_t sum_bytes = backward ? geometry.keys() * 2 * shape.head_width * float_bytes : 0;
  const int64_t sample_bytes = std::min<int64_t>(shape.sequence, 256) * query_bytes + sum_bytes;
  // In bf16 this path is only the fallback for cuDNN.
  const int64_t limit = is_bf16(shape.type) ? 32 * MiB : 256 * MiB;
  return std::clamp<int64_t>(limit / sample_bytes, 1, shape.samples) * sample_bytes;
}

// cuDNN works on whole groups, each a key head of one sample with its query heads. For a query head it holds fp32
// gradients and row sums, and, to be deterministic, a bf16 gradient for every score.
int64_t fused_backward_grant(const AttentionGeometry& geometry, bool deterministic) {
  constexpr int64_t tile = 128;
  const AttentionShape& shape = geometry.shape;
  const int64_t positions = round_up(shape.sequence, tile);
  // Each of a packed row's shortest documents takes a whole tile.
  const int64_t short_scores = geometry.form.positions ? (most_documents(shape.sequence) + 1) * tile * tile : 0;
  const int64_t scores = deterministic ? std::max(positions * positions, short_scores) : 0;
  const int64_t head_bytes = positions * (2 * shape.head_width + 8) * float_bytes + 2 * scores;
  const int64_t group_bytes = checked_multiply(shape.heads / shape.kv_heads, head_bytes);
  if (group_bytes > 4 * GiB) return 0;
  const int64_t groups = std::clamp<int64_t>(GiB / group_bytes, 1, shape.samples * shape.kv_heads);
  if (!geometry.form.positions) return groups * group_bytes;
  // The ragged form gives its fp32 gradients the operands' pitch, however few heads a slice has. With grouped heads,
  // the keys' and the values' have that pitch once for each query head of a group.
  const int64_t sharing = shape.heads / shape.kv_heads;
  const int64_t sample_bytes = shape.sequence * shape.qkv_width() * float_bytes * (sharing > 1 ? 1 + 2 * sharing : 1);
  const int64_t samples = std::clamp<int64_t>(GiB / sample_bytes, 1, ceil_divide(groups, shape.kv_heads));
  return std::min(groups, samples * shape.kv_heads) * group_bytes + samples * sample_bytes;
}

int64_t attention_grant(const AttentionGeometry& geometry, bool backward, bool deterministic) {
  const AttentionShape& shape = geometry.shape;
  const int64_t blocked = blocked_grant(geometry, backward);
  if (!is_bf16(shape.type)) return blocked;
  const int64_t document_tables =
      geometry.form.positions ? shape.samples * 64 * (most_documents(shape.sequence) + 64) : 0;
  const int64_t bookkeeping = 16 * KiB + document_tables;
  return std::max(blocked, bookkeeping + (backward ? fused_backward_grant(geometry, deterministic) : 0));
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
  static int64_t of(const Matmul& k) { return matmul_grant(k); }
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
