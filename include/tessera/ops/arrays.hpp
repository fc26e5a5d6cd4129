#pragma once

#include <functional>
#include <optional>

#include "tessera/ops/ops.hpp"

// What NumPy does to arrays, for each sample on its own. A `shape` is one sample's. A `dim` counts the batch as 0, and
// from the end if it is negative. A function may add several nodes, of which the last has the given name.
namespace tessera::ops {

// The same values for every sample, from a parameter or a constant of one sample's shape.
TensorId for_each_sample(Graph& graph, const std::string& name, TensorId values);
// A constant, whose element i is value(i).
TensorId table(Graph& graph, const std::string& name, const TensorType& type, std::function<double(int64_t)> value);

TensorId cast(Graph& graph, const std::string& name, TensorId x, DType type);
TensorId flatten(Graph& graph, const std::string& name, TensorId x);
// One size may be -1, for what is left, and a 0 stands for the size that x has there.
TensorId reshape(Graph& graph, const std::string& name, TensorId x, Shape shape);
TensorId permute(Graph& graph, const std::string& name, TensorId x, const Shape& order);
// Repeats x along its axes of size 1. A -1 keeps a size.
TensorId expand(Graph& graph, const std::string& name, TensorId x, Shape shape);
TensorId concat(Graph& graph, const std::string& name, std::span<const TensorId> parts, int64_t dim);
// As x[start:stop:step] in Python.
TensorId slice(Graph& graph, const std::string& name, TensorId x, int64_t dim, int64_t start,
               std::optional<int64_t> stop, int64_t step);

enum class PaddingMode : uint8_t { zeros, circular, reflect, replicate };
// `sides` has two numbers for each axis, from the last one backwards. A negative one crops.
TensorId pad(Graph& graph, const std::string& name, TensorId x, const Shape& sides, PaddingMode mode, double value = 0);

// The samples' shapes broadcast, in these three.
TensorId sum(Graph& graph, const std::string& name, std::span<const TensorId> terms);
TensorId product(Graph& graph, const std::string& name, std::span<const TensorId> factors);
TensorId matmul(Graph& graph, const std::string& name, TensorId a, TensorId b);

enum class Reduction : uint8_t { sum, mean };
// A sample keeps one axis at least.
TensorId reduce(Graph& graph, const std::string& name, TensorId x, const Shape& dims, Reduction reduction,
                bool keeps_axes);

using kernels::Formula;
TensorId pointwise(Graph& graph, const std::string& name, TensorId x, const Formula& formula);

}  // namespace tessera::ops
