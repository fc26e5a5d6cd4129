#pragma once

#include "../common.hpp"

// For ops that exchange data among the ranks that share a sample.
namespace tessera::ops {

// In a rule: a dimension of this size that the context ranks split.
inline std::string in_parts(const Graph& graph, int64_t size) {
  return segmented(FactorRule::part, {size / graph.context.parts});
}
// The same for a tensor's positions, which stay whole without such ranks.
inline std::string positions_in_parts(const Graph& graph, TensorId x) {
  return graph.context_dimension(x) == 1 ? in_parts(graph, graph.type(x).shape[1]) : "_";
}

// Those of a tensor [samples, channels, pixels...], whose pixels only context ranks split.
inline Factors grid_in_parts(const Graph& graph, TensorId x) {
  const std::optional<size_t> dimension = graph.context_dimension(x);
  const Factors whole = Factors(graph, x).whole_from(2);
  return dimension ? whole.with(*dimension, in_parts(graph, graph.type(x).shape[*dimension])) : whole;
}
// Among the ranks that split the pixels of `x`.
inline Ref sum_over_grid(Emitter& at, const View& x, const Elements& sums, Ref own) {
  for (const Split& split : std::span(x.splits).subspan(2))
    own = at.collective(CollectiveKind::all_reduce, sums.type, sums.count, own, split);
  return own;
}

// Collectives on matrices whose rows consist of a piece for each rank. `shape` has a piece's bytes.
class Exchange {
 public:
  Exchange(Emitter& at, const Split& among, DType type) : at_(at), among_(among), type_(type) {}

  kernels::Interleaving pieces(int64_t rows, const Shape& segments) const;

  // From this rank's piece of each row to whole rows.
  Ref gather(const kernels::Interleaving& shape, Ref own) const;
  // This rank's piece of the sum of all ranks' whole rows.
  Ref sum(const kernels::Interleaving& shape, Ref whole) const;
  // Sends each rank its piece of `in`. What arrives becomes the pieces of `out`.
  void trade(const kernels::Interleaving& leaving, Ref in, const kernels::Interleaving& arriving, Ref out) const;

 private:
  Ref regrouped(const kernels::Interleaving& shape, bool to_parts, Ref in) const;

  Emitter& at_;
  Split among_;
  DType type_;
};

}  // namespace tessera::ops
