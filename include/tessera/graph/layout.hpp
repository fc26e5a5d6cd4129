#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace tessera {

// How the ranks along one mesh axis hold a tensor.
struct Layout {
  enum class Kind : uint8_t {
    replicated,
    split,
    partial,  // The tensor is the sum of what the ranks hold.
  };

  Kind kind = Kind::replicated;
  int dimension = 0;
  // Where the dimension is several tensors side by side, their relative sizes. Each is split on its own.
  std::vector<int64_t> segments;

  static Layout replicated() { return {}; }
  static Layout partial() { return {.kind = Kind::partial}; }
  static Layout split(int dimension) { return {.kind = Kind::split, .dimension = dimension}; }

  bool splits(int along) const { return kind == Kind::split && dimension == along; }
  // The layout in which local kernels produce, and need, the tensor's gradient.
  Layout of_gradient() const {
    if (kind == Kind::split) return *this;
    return kind == Kind::replicated ? partial() : replicated();
  }
  bool operator==(const Layout&) const = default;
};

// A mesh's axes are numbered from 0. The first splits the batch.
inline constexpr int data_axis = 0, most_axes = 4;

// A set of mesh axes, a bit each.
using Axes = unsigned;
inline constexpr Axes all_axes = (1U << most_axes) - 1;
constexpr Axes only(int axis) { return 1U << axis; }
constexpr bool has_axis(Axes axes, int axis) { return (axes & only(axis)) != 0; }

// A layout on each axis. Where several split one dimension, the earlier cuts it first. An axis of one rank replicates,
// and so does one that the mesh lacks.
using Sharding = std::array<Layout, most_axes>;

}  // namespace tessera
