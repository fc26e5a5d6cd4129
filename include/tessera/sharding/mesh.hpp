#pragma once

#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "tessera/graph/layout.hpp"
#include "tessera/program/program.hpp"

namespace tessera {

struct MeshAxis {
  std::string name;
  int size = 1;
  // The letters of factor rules that it may split, the preferred one first. Empty: any. Without such a list, each axis
  // would multiply the solver's options by the number of an op's factors.
  std::string factors;
  bool deals_experts = false;   // Then an op with experts splits them along it. No other axis splits them.
  bool splits_batch = false;    // As a part of the data axis.
  bool splits_samples = false;  // The context axis. It splits each op's context_factor, and has no other choice.
};

// Ranks as a grid. The pipeline rank varies slowest, and the ranks that have the same one share a program. The last
// axis varies fastest, so that its groups lie within a node.
struct Mesh {
  int pipeline;
  std::vector<MeshAxis> axes;  // The sharding axes: "data" first and "tensor" last.
  std::vector<int> indices;    // By rank: its place in the grid. Empty: its own number.

  // NOLINTNEXTLINE(google-explicit-constructor): {2} and {2, 4, 8} are both meshes.
  Mesh(int pipeline_ranks = 1, int data = 1, int tensor = 1)
      : pipeline(pipeline_ranks), axes{{.name = "data", .size = data, .splits_batch = true}, {"tensor", tensor}} {}
  // With another axis before the tensor axis.
  Mesh with(const MeshAxis& axis) const;
  // With so many context ranks, next to the tensor ranks. Call it after `dealing`.
  Mesh sharing_samples(int ranks) const;
  // With experts dealt out among so many ranks: neighbouring data ranks, or else the tensor ranks of those. Where they
  // are only some of the data ranks, they become an axis of their own. Nothing if the number does not suit.
  std::optional<Mesh> dealing(int ranks) const;

  Axes batch_axes() const { return axes_where(&MeshAxis::splits_batch); }
  int data() const { return size(batch_axes()); }
  int expert() const { return size(axes_where(&MeshAxis::deals_experts)); }
  Axes context_axes() const { return axes_where(&MeshAxis::splits_samples); }
  int context() const { return size(context_axes()); }
  // What tells the meshes of one pipeline rank apart.
  using Sizes = std::tuple<int, int, int, int>;
  Sizes sizes() const { return {data(), tensor(), expert(), context()}; }
  int tensor() const { return axes.back().size; }
  int tensor_axis() const { return axis_count() - 1; }
  int axis_count() const { return static_cast<int>(axes.size()); }
  int ranks() const { return pipeline * size(all_axes); }
  int size(Axes along) const;
  // The axes with more than one rank.
  Axes wide_axes() const;
  // From a rank to its neighbour along the last of these axes.
  int stride(Axes along) const;

  int pipeline_rank_of(int rank) const { return index_of(rank) / size(all_axes); }
  // The rank's index among those that differ from it only along these axes.
  int position(Axes along, int rank) const;

  // Groups of ranks that differ only along these axes, each spanning `pipeline_ranks`. If that is empty, each pipeline
  // rank has groups of its own. Members are in order of pipeline rank, then of position.
  std::vector<std::vector<int>> groups(Axes along, std::span<const int> pipeline_ranks = {}) const;

 private:
  Axes axes_where(bool MeshAxis::*flag) const;
  int index_of(int rank) const { return indices.empty() ? rank : indices[rank]; }
};

// Puts the ranks of each node side by side, however the launcher placed them. `nodes` names each rank's.
std::vector<int> order_by_node(std::span<const int> nodes);

}  // namespace tessera
