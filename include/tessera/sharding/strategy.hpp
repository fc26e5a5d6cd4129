#pragma once

#include <array>
#include <string>
#include <vector>

#include "tessera/graph/graph.hpp"
#include "tessera/sharding/mesh.hpp"

namespace tessera {

// For each mesh axis, the factor of an op's rule that it splits. With `whole`, its ranks all do the same work.
// A tensor with the factor is split on it. Without it, an input is replicated and an output is partial.
// With `partial`, the inputs in which the op is linear are partial sums, and so are its outputs.
struct Strategy {
  std::array<char, most_axes> factors = {FactorRule::whole, FactorRule::whole, FactorRule::whole, FactorRule::whole};

  Sharding input(const Node& node, size_t index) const;
  Sharding output(const Node& node, size_t index) const;
  // The sharding in which the op's kernels produce, or need, the gradient of an operand.
  Sharding gradient(const Sharding& operand) const;
  // "b o", "b _": in the order of the axes.
  std::string name(const Mesh& mesh) const;
  bool operator==(const Strategy&) const = default;
};

// All strategies under which the node's sizes divide. Partial sums are offered only where they can save a reduction.
std::vector<Strategy> strategies_of(const Graph& graph, const Node& node, const Mesh& mesh);

// One for each node. Samples are split on the data axis. On the tensor axis, weights are split by outputs, and what
// follows stays split until a GEMM sums over it. The rest is split along the sequence, or not at all. Partial sums are
// added before they are reduced. Any other axis splits the first of its own factors that an op has. What does not
// divide stays whole.
std::vector<Strategy> megatron_strategies(const Graph& graph, const Mesh& mesh, bool sequence_parallel);
std::vector<Strategy> random_strategies(const Graph& graph, const Mesh& mesh, uint64_t seed);

}  // namespace tessera
