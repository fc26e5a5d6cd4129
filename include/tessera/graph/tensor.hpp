#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tessera/core/arithmetic.hpp"
#include "tessera/core/dtype.hpp"
#include "tessera/core/shape.hpp"

namespace tessera {

using TensorId = int;
inline constexpr TensorId no_tensor = -1;

struct TensorType {
  Shape shape;
  DType dtype{};

  int64_t elements() const { return element_count(shape); }
  int64_t bytes() const { return checked_multiply(elements(), size_of(dtype)); }
  // As a matrix whose columns are the last dimension.
  int64_t columns() const { return shape.back(); }
  int64_t rows() const { return elements() / columns(); }
  TensorType with_columns(int64_t count) const {
    TensorType result = *this;
    result.shape.back() = count;
    return result;
  }
  bool operator==(const TensorType&) const = default;
};

enum class Role : uint8_t {
  activation,  // Computed for each microbatch, as activations' gradients are too.
  feed,        // Supplied with each step.
  constant,
  parameter,
  parameter_gradient,  // fp32. Every use of the parameter, in every microbatch, adds to it.
  state,               // Lasts from step to step without being trained. Ops update it in place.
  result,              // What the host gets back. A sum is fp64, and every microbatch adds to it.
};

// The optimizer treats the parameters of a group alike.
enum class ParameterGroup : uint8_t {
  matrices,  // Two or more dimensions.
  vectors,
  hidden,  // The blocks' matrices, if the optimizer treats them apart from the others.
  frozen,  // No gradient, no optimizer state and no update. Checkpoints get its exact values from a master copy.
  base,    // Frozen under adapters. It has no master copy, and is saved once a run.
};
constexpr bool is_trained(ParameterGroup group) {
  return group != ParameterGroup::frozen && group != ParameterGroup::base;
}

enum class Dimension : uint8_t { sample, sequence, feature, space };

// A tensor has no storage: lowering gives it a place.
struct Tensor {
  std::string name;  // Within its section.
  int section = 0;
  TensorType type;
  Role role = Role::activation;
  // Of a feed or an activation: its dimensions before the features. Any after the features are spatial.
  std::vector<Dimension> leading = {Dimension::sample};
  int writer = -1;  // The node, if there is one.
  int readers = 0;

  Dimension dimension(size_t index) const {
    if (index < leading.size()) return leading[index];
    return index == leading.size() ? Dimension::feature : Dimension::space;
  }
};

}  // namespace tessera
