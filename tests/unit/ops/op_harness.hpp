#pragma once

#include <functional>
#include <vector>

#include "tessera/ops/ops.hpp"
#include "tessera/sharding/mesh.hpp"

namespace tessera::test {

using Values = std::vector<double>;
using PlainLoop = std::function<Values(const std::vector<Values>& inputs)>;

inline constexpr int64_t samples = 12;  // Like every size in these tests, so that 2, 3 and 4 ranks can split it.
inline constexpr int64_t classes = 11;  // Tokens and targets are below this.
inline constexpr StepValues step = {.step = 3, .target_weight = 0.25F};

// A graph to which a test adds one node.
struct OneOp : Graph {
  explicit OneOp(int64_t sequence_length = 0) : Graph(test::samples, "test"), sequence(sequence_length) {}
  TensorId activation(int64_t width);
  TensorId images(Shape sample, DType type = DType::f32);
  TensorId weight(const Shape& shape);

  int64_t sequence = 0;
};

// A matrix from a formula for its elements.
Values matrix(int64_t rows, int64_t columns, const std::function<double(int64_t, int64_t)>& element);
double sum(int64_t count, const std::function<double(int64_t)>& term);

// Runs the node's kernels on the CPU device with random inputs, and checks:
// - its first output, followed by any further sums, against the plain loop;
// - each input's gradient against finite differences of that loop;
// - that any subset of those gradients comes out the same, and that the op asks for no other;
// - that every strategy on meshes of 1x2, 2x1, 2x2, 1x3 and 2x2x2 gives the same output and gradients.
void check_op(const Graph& graph, const PlainLoop& plain_loop);

// The whole tensor's elements that a rank holds, in the order of its shard.
std::vector<int64_t> held_elements(const TensorType& type, const Sharding& sharding, const Mesh& mesh, int rank);

}  // namespace tessera::test
