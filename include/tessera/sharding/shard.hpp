#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "tessera/graph/tensor.hpp"
#include "tessera/sharding/mesh.hpp"

// What a sharding leaves to one rank.
namespace tessera {

inline auto operator<=>(const Layout& a, const Layout& b) {
  return std::tie(a.kind, a.dimension, a.segments) <=> std::tie(b.kind, b.dimension, b.segments);
}

// The axes whose layout is of this kind, among those with several ranks.
Axes axes_with(const Sharding& sharding, Layout::Kind kind, const Mesh& mesh);
Axes axes_splitting(const Sharding& sharding, int dimension);

// Of a feed, and of the rows that the host gets back: each data rank has its own samples.
Sharding rows_sharding(const Mesh& mesh);

// Whether every rank's shard is of the same size, in each segment.
bool divides(const TensorType& whole, const Sharding& sharding, const Mesh& mesh);
TensorType shard_type(const TensorType& whole, const Sharding& sharding, const Mesh& mesh);

// Where the elements of one rank's shard lie in the whole tensor. Both are counted row-major, in the same order.
class ShardMap {
 public:
  ShardMap(const TensorType& whole, const Sharding& sharding, const Mesh& mesh, int rank);

  // How many of the whole tensor's elements before this one the shard has.
  int64_t held_before(int64_t element) const;
  // The runs of the whole tensor that make up this part of the shard.
  std::vector<Range> runs(Range part) const;

 private:
  struct Dimension {
    std::vector<Range> held;  // A run for each segment.
    int64_t whole_stride = 1, shard_stride = 1;
  };
  std::vector<Dimension> dimensions_;  // Up to the last that is split.
};

// "S0 R", "P S2": in the order of the axes.
std::string describe(const Sharding& sharding, const Mesh& mesh);

}  // namespace tessera
