#pragma once

#include "tessera/ops/arrays.hpp"

namespace tessera::ops {

struct Broadcasting {
  TensorId a = no_tensor, b = no_tensor;  // With equally many axes.
  Shape shape;                            // What both broadcast to, with the batch.
};

// The last `own_axes` take no part, and are left out of the shape.
Broadcasting align_axes(Graph& graph, const std::string& name, TensorId a, TensorId b, size_t own_axes);

}  // namespace tessera::ops
