#pragma once

#include <cstdint>

#include "tessera/program/program.hpp"

namespace tessera {

// Bytes for each BufferUse.
struct MemoryUse {
  int64_t weights = 0, gradients = 0, optimizer = 0, activations = 0, scratch = 0, data = 0;

  int64_t total() const { return weights + gradients + optimizer + activations + scratch + data; }
};

// The buffers that are live when most bytes are, each from its first use to its last.
MemoryUse memory_at_peak(const Program& program, Pool pool);

}  // namespace tessera
