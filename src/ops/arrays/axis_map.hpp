#pragma once

#include <functional>

#include "tessera/ops/arrays.hpp"

namespace tessera::ops {

// A sparse linear map along one dimension.
struct AxisMap {
  // Adds weight times an input to the output whose terms are being listed.
  using AddTerm = std::function<void(int64_t source, double weight)>;

  size_t dimension = 0;
  int64_t length = 0;  // Of the result.
  std::function<void(int64_t output, const AddTerm&)> terms;
  double fill = 0;  // For an output without terms.
};

// Applies the maps in turn, with a node for each, or one that does nothing if there are none. `type` is the nodes'.
TensorId map_axes(Graph& graph, const std::string& name, const char* type, TensorId x, std::span<const AxisMap> maps);

}  // namespace tessera::ops
