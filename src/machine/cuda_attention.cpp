#include "cuda_attention.hpp"

#include <algorithm>
#include <utility>

#include "tessera/core/units.hpp"
#include "tessera/machine/attention_tiling.hpp"

namespace tessera {
namespace {

using namespace kernels;

// cuDNN works on whole groups, each a key head of one sample with its query heads. For a query head it holds fp32
// gradients and row sums, and, to be deterministic, a bf16 gradient for every score.
int64_t fused_group_bytes(const AttentionGeometry& geometry, bool deterministic) {
  constexpr int64_t tile = 128;
  const AttentionShape& shape = geometry.shape;
  const int64_t positions = round_up(shape.sequence, tile);
  // Each of a packed row's shortest documents takes a whole tile.
  const int64_t short_scores = geometry.form.positions ? (most_documents(shape.sequence) + 1) * tile * tile : 0;
  const int64_t scores = deterministic ? std::max(positions * positions, short_scores) : 0;
  const int64_t head_bytes = positions * (2 * shape.head_width + 8) * size_of(DType::f32) + 2 * scores;
  return checked_multiply(shape.heads / shape.kv_heads, head_bytes);
}

constexpr int64_t cudnn_bookkeeping_bytes = 16 * KiB;

int64_t fused_backward_grant(const AttentionGeometry& geometry, bool deterministic) {
  const AttentionShape& shape = geometry.shape;
  const int64_t group_bytes = fused_group_bytes(geometry, deterministic);
  if (group_bytes > 4 * GiB) {
    const AttentionTiling tiling = tiling_of(geometry, 2 * GiB);
    return tiling.tile >= 1024 ? tiling.bytes : 0;
  }
  const int64_t groups = std::clamp<int64_t>(GiB / group_bytes, 1, shape.samples * shape.kv_heads);
  if (!geometry.form.positions) return groups * group_bytes;
  // The ragged form gives its fp32 gradients the operands' pitch, however few heads a slice has. With grouped heads,
  // the keys' and the values' have that pitch once for each query head of a group.
  const int64_t sharing = shape.heads / shape.kv_heads;
  const int64_t sample_bytes =
      shape.sequence * shape.qkv_width() * size_of(DType::f32) * (sharing > 1 ? 1 + 2 * sharing : 1);
  const int64_t samples = std::clamp<int64_t>(GiB / sample_bytes, 1, ceil_divide(groups, shape.kv_heads));
  return std::min(groups, samples * shape.kv_heads) * group_bytes + samples * sample_bytes;
}

}  // namespace

// Forward, it holds scores and probabilities. Backward, it also holds their gradients, and fp32 sums for a key head
// and a value head.
AttentionBlocking blocking_of(const AttentionGeometry& geometry, bool backward) {
  const AttentionShape& shape = geometry.shape;
  const int64_t wide = size_of(DType::f32), queries = std::min<int64_t>(shape.sequence, 256);
  const int64_t query_bytes = round_up(geometry.keys(), 8) * (wide + size_of(shape.type)) * (backward ? 2 : 1);
  const int64_t sum_bytes = backward ? geometry.keys() * 2 * shape.head_width * wide : 0;
  const int64_t sample_bytes = queries * query_bytes + sum_bytes;
  // In bf16 this path is only the fallback for cuDNN.
  const int64_t limit = is_bf16(shape.type) ? 32 * MiB : 256 * MiB;
  const int64_t samples = std::clamp<int64_t>(limit / sample_bytes, 1, shape.samples);
  return {queries, samples, samples * sample_bytes};
}

AttentionTiling tiling_of(const AttentionGeometry& geometry, int64_t most_bytes) {
  const AttentionShape& shape = geometry.shape;
  if (!is_fusible(geometry) || geometry.form.positions || geometry.form.window > 0) return {};
  for (int64_t count = 2; shape.sequence / count >= 64; ++count) {
    if (shape.sequence % count != 0) continue;
    const AttentionShape one{1, shape.sequence / count, shape.heads / shape.kv_heads, 1, shape.head_width, shape.type};
    AttentionTiling tiling{.tile = one.sequence};
    const auto append = [&](int64_t bytes) {
      return std::exchange(tiling.bytes, tiling.bytes + round_up(bytes, buffer_alignment));
    };
    tiling.sums = append(shape.sequence * one.qkv_width() * size_of(DType::f32));
    tiling.qkv = append(one.qkv().bytes());
    tiling.dqkv = append(one.qkv().bytes());
    tiling.out = append(one.out().bytes());
    tiling.dout = append(one.out().bytes());
    tiling.statistics = append(one.statistics().bytes());
    tiling.library = append(cudnn_bookkeeping_bytes + fused_group_bytes({one, {}}, true));
    if (tiling.bytes <= most_bytes) return tiling;
  }
  return {};
}

int64_t attention_grant(const AttentionGeometry& geometry, bool backward, bool deterministic) {
  const AttentionShape& shape = geometry.shape;
  const int64_t blocked = blocking_of(geometry, backward).workspace_bytes;
  if (!is_bf16(shape.type)) return blocked;
  const int64_t document_tables =
      geometry.form.positions ? shape.samples * 64 * (most_documents(shape.sequence) + 64) : 0;
  const int64_t bookkeeping = cudnn_bookkeeping_bytes + document_tables;
  if (!backward) return std::max(blocked, bookkeeping);
  const int64_t fused = fused_backward_grant(geometry, deterministic);
  if (fused == 0) return blocked;
  // Where determinism decides the path, the grant must show which it is.
  if (fused_backward_grant(geometry, true) == 0) return bookkeeping + std::max(blocked, fused);
  return std::max(blocked, bookkeeping + fused);
}

bool is_fusible(const AttentionGeometry& geometry) {
  const AttentionShape& shape = geometry.shape;
  return is_bf16(shape.type) && shape.head_width % 8 == 0 && shape.head_width <= 256 && !geometry.form.kv;
}

bool lacks_fused_workspace(const AttentionGeometry& geometry, int64_t granted) {
  return fused_backward_grant(geometry, true) == 0 && granted == blocking_of(geometry, true).workspace_bytes;
}

}  // namespace tessera
