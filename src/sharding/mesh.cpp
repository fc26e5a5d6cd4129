#include "tessera/sharding/mesh.hpp"

#include <algorithm>
#include <numeric>

#include "tessera/core/error.hpp"

namespace tessera {

Mesh Mesh::with(const MeshAxis& axis) const {
  if (axis_count() == most_axes) fail("a mesh has at most {} axes", most_axes);
  Mesh wider = *this;
  wider.axes.insert(wider.axes.end() - 1, axis);
  return wider;
}

Mesh Mesh::sharing_samples(int ranks) const {
  return ranks == 1 ? *this : with({.name = "context", .size = ranks, .splits_samples = true});
}

std::optional<Mesh> Mesh::dealing(int ranks) const {
  Mesh dealt = *this;
  if (data() % ranks != 0) {
    if (ranks % tensor() != 0 || data() % (ranks / tensor()) != 0) return std::nullopt;
    dealt.axes.back().deals_experts = true;
    ranks /= tensor();
  }
  if (ranks == 1) return dealt;
  if (ranks == data()) {
    dealt.axes.front().deals_experts = true;
    return dealt;
  }
  dealt.axes.front().size /= ranks;
  return dealt.with({.name = "expert", .size = ranks, .factors = "eb", .deals_experts = true, .splits_batch = true});
}

Axes Mesh::axes_where(bool MeshAxis::*flag) const {
  Axes found = 0;
  for (int axis = 0; axis < axis_count(); ++axis) found |= axes[axis].*flag ? only(axis) : 0;
  return found;
}

int Mesh::size(Axes along) const {
  int ranks = 1;
  for (int axis = 0; axis < axis_count(); ++axis) ranks *= has_axis(along, axis) ? axes[axis].size : 1;
  return ranks;
}

Axes Mesh::wide_axes() const {
  Axes wide = 0;
  for (int axis = 0; axis < axis_count(); ++axis) wide |= axes[axis].size > 1 ? only(axis) : 0;
  return wide;
}

int Mesh::stride(Axes along) const {
  int ranks = 1;
  for (int axis = axis_count(); axis-- > 0 && !has_axis(along, axis);) ranks *= axes[axis].size;
  return ranks;
}

int Mesh::position(Axes along, int rank) const {
  int found = 0;
  for (int axis = 0; axis < axis_count(); ++axis) {
    if (has_axis(along, axis)) found = found * axes[axis].size + index_of(rank) / stride(only(axis)) % axes[axis].size;
  }
  return found;
}

std::vector<std::vector<int>> Mesh::groups(Axes along, std::span<const int> pipeline_ranks) const {
  const int members = size(along), across = size(~along);
  const size_t count = static_cast<size_t>(across) * (pipeline_ranks.empty() ? pipeline : 1);
  std::vector<std::vector<int>> found(count, std::vector<int>(members * std::max<size_t>(pipeline_ranks.size(), 1)));
  for (int rank = 0; rank < ranks(); ++rank) {
    const auto listed = std::ranges::find(pipeline_ranks, pipeline_rank_of(rank));
    if (pipeline_ranks.empty()) {
      found[pipeline_rank_of(rank) * across + position(~along, rank)][position(along, rank)] = rank;
    } else if (listed != pipeline_ranks.end()) {
      found[position(~along, rank)][(listed - pipeline_ranks.begin()) * members + position(along, rank)] = rank;
    }
  }
  return found;
}

std::vector<int> order_by_node(std::span<const int> nodes) {
  std::vector<int> ranks(nodes.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return nodes[rank]; });
  std::vector<int> indices(nodes.size());
  for (int index = 0; index < std::ssize(ranks); ++index) indices[ranks[index]] = index;
  return indices;
}

}  // namespace tessera
