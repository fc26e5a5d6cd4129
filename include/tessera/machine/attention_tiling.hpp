#pragma once

#include "tessera/kernels/sequences/attention.hpp"

namespace tessera {

// cuDNN's deterministic backward pass stores every score's gradient. A long sequence therefore goes to it as square
// tiles of queries by keys, for one key head at a time.
struct AttentionTiling {
  int64_t tile = 0;  // Positions. 0 if there is no such tiling.
  // Offsets in the workspace: the head's fp32 gradients, one tile's operands, and what is left for cuDNN.
  int64_t sums = 0, qkv = 0, dqkv = 0, out = 0, dout = 0, statistics = 0, library = 0;
  int64_t bytes = 0;
};

// With the largest tile that divides the sequence and fits.
AttentionTiling tiling_of(const kernels::AttentionGeometry& geometry, int64_t most_bytes);

}  // namespace tessera
