#include "attention_blocks.hpp"

#include <cmath>

#include "tessera/core/error.hpp"

namespace tessera::cuda {
namespace {

// Larger blocks compute more of the scores that the causal mask discards.
constexpr int64_t most_queries = 256;

Matrix score_matrix(void* data, DType type, const AttentionBlock& block) {
  return {data, type, block.pitch(), block.queries.size() * block.pitch()};
}

// Row-major: c[m,n] = a[m,k] b[k,n] in each of the block's samples.
Gemm batched(const AttentionBlock& block, std::array<int64_t, 3> mnk, Matrix a, Matrix b, Matrix c) {
  return from_row_major({.m = mnk[0], .n = mnk[1], .k = mnk[2], .batch = block.samples.size(), .a = a, .b = b, .c = c});
}

Gemm accumulating(Gemm gemm) {
  gemm.accumulate = true;
  return gemm;
}

}  // namespace

float score_scale(const kernels::AttentionShape& shape) {
  return static_cast<float>(1 / std::sqrt(static_cast<double>(shape.head_width)));
}

AttentionBlocks::AttentionBlocks(const kernels::AttentionShape& shape, const Workspace& workspace, bool backward)
    : shape_(shape) {
  const int64_t wide = size_of(DType::f32);
  const int64_t pitch = round_up(shape.sequence, 8);
  const int64_t query_bytes = pitch * (wide + size_of(shape.type)) * (backward ? 2 : 1);
  const int64_t sum_bytes = backward ? shape.sequence * 2 * shape.head_width * wide : 0;
  queries_ = std::min({shape.sequence, most_queries, (workspace.bytes - sum_bytes) / query_bytes});
  if (queries_ < 1) fail("attention needs {} bytes of workspace, and has {}", sum_bytes + query_bytes, workspace.bytes);
  if (queries_ > 8 && queries_ < shape.sequence) queries_ -= queries_ % 8;
  samples_ = std::min(shape.samples, workspace.bytes / (sum_bytes + queries_ * query_bytes));

  auto* next = workspace.memory.as<std::byte>();
  const auto take = [&](int64_t element_bytes) -> void* {
    return std::exchange(next, next + samples_ * queries_ * pitch * element_bytes);
  };
  memory_.scores = static_cast<float*>(take(wide));
  memory_.probabilities = take(size_of(shape.type));
  if (!backward) return;
  memory_.dprobabilities = static_cast<float*>(take(wide));
  memory_.dscores = take(size_of(shape.type));
  memory_.sums = reinterpret_cast<float*>(next);
}

void AttentionBlocks::for_each_group(const std::function<void(Range, int64_t)>& visit) const {
  for (int64_t sample = 0; sample < shape_.samples; sample += samples_) {
    const Range samples{sample, std::min(sample + samples_, shape_.samples)};
    for (int64_t kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) visit(samples, kv_head);
  }
}

std::vector<AttentionBlock> AttentionBlocks::of_group(Range samples, int64_t kv_head) const {
  std::vector<AttentionBlock> blocks;
  for (int64_t head = kv_head * group_size(); head < (kv_head + 1) * group_size(); ++head) {
    for (int64_t query = 0; query < shape_.sequence; query += queries_) {
      blocks.push_back({samples, {query, std::min(query + queries_, shape_.sequence)}, head});
    }
  }
  return blocks;
}

Matrix AttentionBlocks::head_matrix(const Ref& tensor, int64_t width, const AttentionBlock& block, int64_t row,
                                    int64_t head) const {
  const int64_t first = (block.samples.begin * shape_.sequence + row) * width + head * shape_.head_width;
  return {tensor.as<std::byte>() + first * size_of(shape_.type), shape_.type, width, shape_.sequence * width};
}

Matrix AttentionBlocks::queries_in(const Ref& qkv, const AttentionBlock& block) const {
  return head_matrix(qkv, shape_.qkv_width(), block, block.queries.begin, block.head);
}

Matrix AttentionBlocks::keys_in(const Ref& qkv, const AttentionBlock& block) const {
  return head_matrix(qkv, shape_.qkv_width(), block, 0, shape_.heads + block.head / group_size());
}

Matrix AttentionBlocks::values_in(const Ref& qkv, const AttentionBlock& block) const {
  return head_matrix(qkv, shape_.qkv_width(), block, 0, shape_.heads + shape_.kv_heads + block.head / group_size());
}

Matrix AttentionBlocks::outputs_in(const Ref& out, const AttentionBlock& block) const {
  return head_matrix(out, shape_.out_width(), block, block.queries.begin, block.head);
}

Gemm AttentionBlocks::scores(const AttentionBlock& block, const Ref& qkv) const {
  Gemm gemm = batched(block, {block.queries.size(), block.keys(), shape_.head_width}, queries_in(qkv, block),
                      transpose(keys_in(qkv, block)), score_matrix(memory_.scores, DType::f32, block));
  gemm.scale = score_scale(shape_);
  return gemm;
}

Gemm AttentionBlocks::output(const AttentionBlock& block, const kernels::Attention& kernel) const {
  return batched(block, {block.queries.size(), shape_.head_width, block.keys()},
                 score_matrix(memory_.probabilities, shape_.type, block), values_in(kernel.qkv, block),
                 outputs_in(kernel.out, block));
}

Gemm AttentionBlocks::probability_gradient(const AttentionBlock& block,
                                           const kernels::AttentionBackward& kernel) const {
  return batched(block, {block.queries.size(), block.keys(), shape_.head_width}, outputs_in(kernel.dout, block),
                 transpose(values_in(kernel.qkv, block)), score_matrix(memory_.dprobabilities, DType::f32, block));
}

std::array<Gemm, 3> AttentionBlocks::input_gradients(const AttentionBlock& block,
                                                     const kernels::AttentionBackward& kernel) const {
  const int64_t width = shape_.head_width;
  const Matrix dscores = score_matrix(memory_.dscores, shape_.type, block);
  const Matrix probabilities = score_matrix(memory_.probabilities, shape_.type, block);
  const auto sums = [&](int64_t column) {
    return Matrix{memory_.sums + column, DType::f32, 2 * width, shape_.sequence * 2 * width};
  };
  const std::array<int64_t, 3> over_queries = {block.keys(), width, block.queries.size()};
  return {batched(block, {block.queries.size(), width, block.keys()}, dscores, keys_in(kernel.qkv, block),
                  queries_in(kernel.dqkv, block)),
          accumulating(batched(block, over_queries, transpose(dscores), queries_in(kernel.qkv, block), sums(0))),
          accumulating(
              batched(block, over_queries, transpose(probabilities), outputs_in(kernel.dout, block), sums(width)))};
}

}  // namespace tessera::cuda
