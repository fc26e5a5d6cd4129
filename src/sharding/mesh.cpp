#include "tessera/sharding/mesh.hpp"

#include <algorithm>
#include <numeric>

namespace tessera {

int Mesh::position(Axes axes, int rank) const {
  const int index = index_of(rank);
  const int along_data = has_axis(axes, data_axis) ? index / tensor % data : 0;
  return has_axis(axes, tensor_axis) ? along_data * tensor + index % tensor : along_data;
}

std::vector<std::vector<int>> Mesh::groups(Axes axes, std::span<const int> pipeline_ranks) const {
  const Axes others = both_axes & ~axes;
  const size_t count = static_cast<size_t>(size(others)) * (pipeline_ranks.empty() ? pipeline : 1);
  std::vector<std::vector<int>> found(count, std::vector<int>(size(axes) * std::max<size_t>(pipeline_ranks.size(), 1)));
  for (int rank = 0; rank < ranks(); ++rank) {
    if (pipeline_ranks.empty()) {
      found[pipeline_rank_of(rank) * size(others) + position(others, rank)][position(axes, rank)] = rank;
    } else if (const auto pipeline_rank = std::ranges::find(pipeline_ranks, pipeline_rank_of(rank));
               pipeline_rank != pipeline_ranks.end()) {
      found[position(others, rank)][(pipeline_rank - pipeline_ranks.begin()) * size(axes) + position(axes, rank)] =
          rank;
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
