#include "attention_blocks.hpp"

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

AttentionBlocks::AttentionBlocks(const kernels::AttentionGeometry& geometry, const Workspace& workspace, bool backward)
    : geometry_(geometry), shape_(geometry.shape) {
  const kernels::AttentionShape& shape = shape_;
  const int64_t wide = size_of(DType::f32);
  const int64_t pitch = round_up(geometry.keys(), 8);
  const int64_t query_bytes = pitch * (wide + size_of(shape.type)) * (backward ? 2 : 1);
  const int64_t sum_bytes = backward ? geometry.keys() * 2 * shape.head_width * wide : 0;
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
      const Range queries = {query, std::min(query + queries_, shape_.sequence)};
      blocks.push_back({samples, queries, head, keys_of(queries)});
    }
  }
  return blocks;
}

// Documents and the queries' offset are known only on the device, where they mask the scores.
Range AttentionBlocks::keys_of(Range queries) const {
  const kernels::AttentionForm& form = geometry_.form;
  if (!form.causal || form.query_offset) return {0, geometry_.keys()};
  const int64_t first = form.window > 0 ? std::max<int64_t>(queries.begin + 1 - form.window, 0) : 0;
  return {first - first % 8, queries.end};
}

Matrix AttentionBlocks::queries_in(const Ref& tensor, int64_t pitch, const AttentionBlock& block) const {
  const int64_t token = block.samples.begin * shape_.sequence + block.queries.begin;
  const int64_t first = token * pitch + block.head * shape_.head_width;
  return {tensor.as<std::byte>() + first * size_of(shape_.type), shape_.type, pitch, shape_.sequence * pitch};
}

Matrix AttentionBlocks::queries_in(const Ref& qkv, const AttentionBlock& block) const {
  return queries_in(qkv, geometry_.query_pitch(), block);
}

Matrix AttentionBlocks::outputs_in(const Ref& out, const AttentionBlock& block) const {
  return queries_in(out, shape_.out_width(), block);
}

Matrix AttentionBlocks::keys_in(const Ref& kv, int64_t head, const AttentionBlock& block) const {
  const int64_t pitch = geometry_.kv_pitch();
  const int64_t first = (block.samples.begin * geometry_.keys() + block.keys.begin) * pitch + head * shape_.head_width;
  return {kv.as<std::byte>() + first * size_of(shape_.type), shape_.type, pitch, geometry_.keys() * pitch};
}

Matrix AttentionBlocks::keys_in(const Ref& kv, const AttentionBlock& block) const {
  return keys_in(kv, geometry_.key_head(block.head / group_size()), block);
}

Matrix AttentionBlocks::values_in(const Ref& kv, const AttentionBlock& block) const {
  return keys_in(kv, geometry_.value_head(block.head / group_size()), block);
}

Gemm AttentionBlocks::scores(const AttentionBlock& block, const kernels::Attention& kernel) const {
  Gemm gemm =
      batched(block, {block.queries.size(), block.keys.size(), shape_.head_width}, queries_in(kernel.qkv, block),
              transpose(keys_in(kernel.keys_and_values(), block)), score_matrix(memory_.scores, DType::f32, block));
  gemm.scale = geometry_.scale();
  return gemm;
}

Gemm AttentionBlocks::output(const AttentionBlock& block, const kernels::Attention& kernel) const {
  return batched(block, {block.queries.size(), shape_.head_width, block.keys.size()},
                 score_matrix(memory_.probabilities, shape_.type, block), values_in(kernel.keys_and_values(), block),
                 outputs_in(kernel.out, block));
}

Gemm AttentionBlocks::probability_gradient(const AttentionBlock& block,
                                           const kernels::AttentionBackward& kernel) const {
  return batched(block, {block.queries.size(), block.keys.size(), shape_.head_width}, outputs_in(kernel.dout, block),
                 transpose(values_in(kernel.keys_and_values(), block)),
                 score_matrix(memory_.dprobabilities, DType::f32, block));
}

std::array<Gemm, 3> AttentionBlocks::input_gradients(const AttentionBlock& block,
                                                     const kernels::AttentionBackward& kernel) const {
  const int64_t width = shape_.head_width;
  const Matrix dscores = score_matrix(memory_.dscores, shape_.type, block);
  const Matrix probabilities = score_matrix(memory_.probabilities, shape_.type, block);
  const auto sums = [&](int64_t column) {
    return Matrix{memory_.sums + block.keys.begin * 2 * width + column, DType::f32, 2 * width,
                  geometry_.keys() * 2 * width};
  };
  const std::array<int64_t, 3> over_queries = {block.keys.size(), width, block.queries.size()};
  return {batched(block, {block.queries.size(), width, block.keys.size()}, dscores,
                  keys_in(kernel.keys_and_values(), block), queries_in(kernel.dqkv, block)),
          accumulating(batched(block, over_queries, transpose(dscores), queries_in(kernel.qkv, block), sums(0))),
          accumulating(
              batched(block, over_queries, transpose(probabilities), outputs_in(kernel.dout, block), sums(width)))};
}

}  // namespace tessera::cuda
