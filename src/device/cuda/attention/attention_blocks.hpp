#pragma once

#include <array>
#include <functional>
#include <vector>

#include "../cublas/gemm.hpp"
#include "tessera/core/arithmetic.hpp"
#include "tessera/kernels/attention.hpp"

// How the blocked attention path cuts its work to fit a workspace, and the GEMMs of each piece.
namespace tessera::cuda {

float score_scale(const kernels::AttentionShape& shape);

// Some queries of one head, in each of some samples.
struct AttentionBlock {
  Range samples, queries;
  int64_t head = 0;

  constexpr int64_t keys() const { return queries.end; }
  // Between the rows of its score matrices, which then suit cuBLASLt's fast algorithms.
  constexpr int64_t pitch() const { return round_up(keys(), 8); }
};

// In the workspace. The matrices are [samples, queries, pitch], and those without a type have the operands'.
struct BlockMemory {
  float* scores = nullptr;
  void* probabilities = nullptr;
  // For the backward pass only.
  float* dprobabilities = nullptr;
  void* dscores = nullptr;
  float* sums = nullptr;  // [samples, sequence, 2, head_width]: the gradients of a key head and its value head.
};

class AttentionBlocks {
 public:
  AttentionBlocks(const kernels::AttentionShape& shape, const Workspace& workspace, bool backward);

  const BlockMemory& memory() const { return memory_; }
  // A group is all blocks that use one key head of the same samples.
  void for_each_group(const std::function<void(Range samples, int64_t kv_head)>& visit) const;
  std::vector<AttentionBlock> of_group(Range samples, int64_t kv_head) const;

  Gemm scores(const AttentionBlock& block, const Ref& qkv) const;
  Gemm output(const AttentionBlock& block, const kernels::Attention& kernel) const;
  Gemm probability_gradient(const AttentionBlock& block, const kernels::AttentionBackward& kernel) const;
  // Writes the queries' gradient, and adds to the sums.
  std::array<Gemm, 3> input_gradients(const AttentionBlock& block, const kernels::AttentionBackward& kernel) const;

 private:
  Matrix head_matrix(const Ref& tensor, int64_t width, const AttentionBlock& block, int64_t row, int64_t head) const;
  Matrix queries_in(const Ref& qkv, const AttentionBlock& block) const;
  Matrix keys_in(const Ref& qkv, const AttentionBlock& block) const;
  Matrix values_in(const Ref& qkv, const AttentionBlock& block) const;
  Matrix outputs_in(const Ref& out, const AttentionBlock& block) const;
  int64_t group_size() const { return shape_.heads / shape_.kv_heads; }

  kernels::AttentionShape shape_;
  int64_t samples_ = 0, queries_ = 0;  // In a full block.
  BlockMemory memory_;
};

}  // namespace tessera::cuda
