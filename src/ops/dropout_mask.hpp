#pragma once

#include "tessera/ops/ops.hpp"

namespace tessera::ops {

// The key is data, not a kernel argument, so that all blocks share one routine.
TensorId dropout_key(Graph& graph, const std::string& name, uint64_t seed);

// A mask is drawn again for each use, rather than stored.
struct DropoutMask {
  float rate = 0;
  Ref key, step, sample_indices;

  kernels::Dropout apply(const View& in, Ref out) const;
};

}  // namespace tessera::ops
