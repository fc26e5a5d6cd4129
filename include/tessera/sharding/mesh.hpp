#pragma once

#include <span>
#include <vector>

#include "tessera/graph/layout.hpp"
#include "tessera/program/program.hpp"

namespace tessera {

// Ranks as a grid of seats. The tensor coordinate varies fastest, so that its groups lie within a node.
// The ranks with one pipeline coordinate are a device of the schedule, and share a program.
struct Mesh {
  int pipeline = 1, data = 1, tensor = 1;
  std::vector<int> indices;  // By rank. Empty: each has its own number.

  int ranks() const { return pipeline * data * tensor; }
  int size(Axes axes) const {
    return (has_axis(axes, data_axis) ? data : 1) * (has_axis(axes, tensor_axis) ? tensor : 1);
  }
  // Those with more than one rank.
  Axes wide_axes() const { return (data > 1 ? only(data_axis) : 0) | (tensor > 1 ? only(tensor_axis) : 0); }

  int pipeline_rank_of(int rank) const { return index_of(rank) / (data * tensor); }
  // Among the ranks that differ from it only along these axes.
  int position(Axes axes, int rank) const;

  // Groups of ranks that differ only along `axes`, and in which of `devices` they are on. Without any devices, each
  // has groups of its own. Members are in order of device, then of position.
  std::vector<std::vector<int>> groups(Axes axes, std::span<const int> pipeline_ranks = {}) const;

 private:
  int index_of(int rank) const { return indices.empty() ? rank : indices[rank]; }
};

// Puts the ranks of each node side by side, however the launcher dealt them out. `nodes` names each rank's.
std::vector<int> order_by_node(std::span<const int> nodes);

}  // namespace tessera
