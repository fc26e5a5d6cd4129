#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

namespace tessera::planner {

// Each vertex takes one of its options. An edge prices every pair of its two ends' options.
class CostGraph {
 public:
  struct Option {
    double seconds = 0, bytes = 0;
  };
  using Choice = std::vector<int>;                 // By vertex.
  using Table = std::vector<std::vector<double>>;  // Seconds, by the first end's option and then the second's.

  std::vector<std::vector<Option>> vertices;

  // Adds to what the two ends already have between them. They may be one vertex.
  void connect(int first, int second, const Table& seconds);
  // By their ends, the lower first.
  const std::map<std::pair<int, int>, Table>& edges() const { return edges_; }

  Option total(const Choice& choice) const;
  int64_t option_pairs() const;

 private:
  std::map<std::pair<int, int>, Table> edges_;
};

// The fastest choice that takes at most `budget` bytes, or none if there is none. It first merges each trivial vertex,
// one with at most two neighbours and no bearing on the budget, into those neighbours, which loses nothing.
std::optional<CostGraph::Choice> fastest_choice(const CostGraph& graph, std::optional<double> budget);

// The same by an integer linear program alone. Its search is limited in nodes, so it always gives the same answer:
// for a very hard problem, the best that it has found.
std::optional<CostGraph::Choice> solve_ilp(const CostGraph& graph, std::optional<double> budget);

}  // namespace tessera::planner
