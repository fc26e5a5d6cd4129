#pragma once

#include <array>
#include <functional>
#include <vector>

#include "../cublas/gemm.hpp"
#include "tessera/core/arithmetic.hpp"
#include "tessera/kernels/sequences/attention.hpp"

// How the blocked attention path cuts its work to fit a workspace, and the GEMMs of each piece.
namespace tessera::cuda {

// Some queries of one head, in each of some samples.
struct AttentionBlock {
  Range samples, queries;
  int64_t head = 0;
  Range keys;  // All that they may see, as far as the host knows.

  // Between the rows of its score matrices, which then suit cuBLASLt's fast algorithms.
  constexpr int64_t pitch() const { return round_up(keys.size(), 8); }
};

// In the workspace. The matrices are [samples, queries, pitch], and those without a type have the operands'.
struct BlockMemory {
  float* scores = nullptr;
  void* probabilities = nullptr;
  // For the backward pass only.
  float* dprobabilities = nullptr;
  void* dscores = nullptr;
  float* sums = nullptr;  // [samples, keys, 2, head_width]: the gradients of a key head and its value head.
};

class AttentionBlocks {
 public:
  AttentionBlocks(const kernels::AttentionGeometry& geometry, const Workspace& workspace, bool backward);

  const BlockMemory& memory() const { return memory_; }
  // A group is all blocks that use one key head of the same samples.
  void for_each_group(const std::function<void(Range samples, int64_t kv_head)>& visit) const;
  std::vector<AttentionBlock> of_group(Range samples, int64_t kv_head) const;

  Gemm scores(const AttentionBlock& block, const kernels::Attention& kernel) const;
  Gemm output(const AttentionBlock& block, const kernels::Attention& kernel) const;
  Gemm probability_gradient(const AttentionBlock& block, const kernels::AttentionBackward& kernel) const;
  // Writes the queries' gradient, and adds to the sums.
  std::array<Gemm, 3> input_gradients(const AttentionBlock& block, const kernels::AttentionBackward& kernel) const;

 private:
  Range keys_of(Range queries) const;
  Matrix queries_in(const Ref& tensor, int64_t pitch, const AttentionBlock& block) const;
  Matrix queries_in(const Ref& qkv, const AttentionBlock& block) const;
  Matrix outputs_in(const Ref& out, const AttentionBlock& block) const;
  Matrix keys_in(const Ref& kv, int64_t head, const AttentionBlock& block) const;
  Matrix keys_in(const Ref& kv, const AttentionBlock& block) const;
  Matrix values_in(const Ref& kv, const AttentionBlock& block) const;
  int64_t group_size() const { return shape_.heads / shape_.kv_heads; }

  kernels::AttentionGeometry geometry_;
  kernels::AttentionShape shape_;
  int64_t samples_ = 0, queries_ = 0;  // In a full block.
  BlockMemory memory_;
};

}  // namespace tessera::cuda
