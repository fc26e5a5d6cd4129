#include "cost_graph.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <ranges>
#include <set>

namespace tessera::planner {
namespace {

using Table = CostGraph::Table;

class Merger {
 public:
  Merger(CostGraph graph, bool budgeted) : graph_(std::move(graph)), neighbours_(graph_.vertices.size()) {
    std::vector<int> open(neighbours_.size());
    std::iota(open.begin(), open.end(), 0);
    kept_.insert(open.begin(), open.end());
    for (const auto& [ends, table] : graph_.edges()) join(ends.first, ends.second);
    while (!open.empty()) {
      const int vertex = open.back();
      open.pop_back();
      const auto [least, most] = std::ranges::minmax(graph_.vertices[vertex], {}, &CostGraph::Option::bytes);
      if (!kept_.contains(vertex) || neighbours_[vertex].size() > 2 || (budgeted && least.bytes != most.bytes))
        continue;
      open.insert(open.end(), neighbours_[vertex].begin(), neighbours_[vertex].end());
      merged_bytes_ += least.bytes;
      merge(vertex);
    }
  }

  std::optional<CostGraph::Choice> solve(std::optional<double> budget) const {
    CostGraph rest;
    std::vector<int> number(neighbours_.size());
    for (const int vertex : kept_) {
      number[vertex] = static_cast<int>(rest.vertices.size());
      rest.vertices.push_back(graph_.vertices[vertex]);
    }
    for (const auto& [ends, table] : graph_.edges()) {
      if (kept_.contains(ends.first) && kept_.contains(ends.second))
        rest.connect(number[ends.first], number[ends.second], table);
    }
    const auto solved = solve_ilp(rest, budget ? std::optional(*budget - merged_bytes_) : std::nullopt);
    if (!solved) return std::nullopt;
    CostGraph::Choice choice(neighbours_.size());
    for (const int vertex : kept_) choice[vertex] = (*solved)[number[vertex]];
    const auto option_of = [&](int vertex) { return vertex == no_vertex ? 0 : choice[vertex]; };
    for (const Merge& merge : std::views::reverse(merges_))
      choice[merge.vertex] = merge.best[option_of(merge.first)][option_of(merge.second)];
    return choice;
  }

 private:
  static constexpr int no_vertex = -1;

  struct Merge {
    int vertex = 0, first = no_vertex, second = no_vertex;
    std::vector<std::vector<int>> best;  // The vertex's option, by those of its neighbours.
  };

  void join(int first, int second) {
    neighbours_[first].insert(second);
    neighbours_[second].insert(first);
  }

  // By the neighbour's option, and then the vertex's.
  Table table_from(int neighbour, int vertex) const {
    const size_t options = graph_.vertices[vertex].size();
    if (neighbour == no_vertex) return {std::vector<double>(options)};
    const Table& stored = graph_.edges().at(std::minmax(neighbour, vertex));
    if (neighbour < vertex) return stored;
    Table turned(stored.front().size(), std::vector<double>(options));
    for (size_t own = 0; own < options; ++own) {
      for (size_t theirs = 0; theirs < turned.size(); ++theirs) turned[theirs][own] = stored[own][theirs];
    }
    return turned;
  }

  void merge(int vertex) {
    Merge& merge = merges_.emplace_back(vertex);
    for (const int neighbour : std::exchange(neighbours_[vertex], {})) {
      (merge.first == no_vertex ? merge.first : merge.second) = neighbour;
      neighbours_[neighbour].erase(vertex);
    }
    kept_.erase(vertex);
    const Table left = table_from(merge.first, vertex), right = table_from(merge.second, vertex);
    Table through(left.size(), std::vector(right.size(), std::numeric_limits<double>::infinity()));
    merge.best.assign(left.size(), std::vector<int>(right.size()));
    for (size_t i = 0; i < left.size(); ++i) {
      for (size_t j = 0; j < right.size(); ++j) {
        for (int own = 0; own < std::ssize(left[i]); ++own) {
          const double seconds = left[i][own] + graph_.vertices[vertex][own].seconds + right[j][own];
          if (seconds >= through[i][j]) continue;
          through[i][j] = seconds;
          merge.best[i][j] = own;
        }
      }
      if (merge.first != no_vertex && merge.second == no_vertex)
        graph_.vertices[merge.first][i].seconds += through[i][0];
    }
    if (merge.second == no_vertex) return;
    graph_.connect(merge.first, merge.second, through);
    join(merge.first, merge.second);
  }

  CostGraph graph_;  // Edges of merged vertices stay in it, and are ignored.
  std::vector<std::set<int>> neighbours_;
  std::set<int> kept_;
  std::vector<Merge> merges_;
  double merged_bytes_ = 0;
};

}  // namespace

void CostGraph::connect(int first, int second, const Table& seconds) {
  if (first == second) {
    for (size_t option = 0; option < seconds.size(); ++option)
      vertices[first][option].seconds += seconds[option][option];
    return;
  }
  const auto [low, high] = std::minmax(first, second);
  Table& table =
      edges_.try_emplace({low, high}, vertices[low].size(), std::vector<double>(vertices[high].size())).first->second;
  for (size_t i = 0; i < table.size(); ++i) {
    for (size_t j = 0; j < table[i].size(); ++j) table[i][j] += first < second ? seconds[i][j] : seconds[j][i];
  }
}

int64_t CostGraph::option_pairs() const {
  int64_t pairs = 0;
  for (const auto& [ends, table] : edges_) pairs += std::ssize(table) * std::ssize(table.front());
  return pairs;
}

CostGraph::Option CostGraph::total(const Choice& choice) const {
  Option sum;
  for (size_t vertex = 0; vertex < vertices.size(); ++vertex) {
    sum.seconds += vertices[vertex][choice[vertex]].seconds;
    sum.bytes += vertices[vertex][choice[vertex]].bytes;
  }
  for (const auto& [ends, table] : edges_) sum.seconds += table[choice[ends.first]][choice[ends.second]];
  return sum;
}

std::optional<CostGraph::Choice> fastest_choice(const CostGraph& graph, std::optional<double> budget) {
  std::optional<CostGraph::Choice> free = Merger(graph, false).solve(std::nullopt);
  if (!budget || (free && graph.total(*free).bytes <= *budget)) return free;
  return Merger(graph, true).solve(budget);
}

}  // namespace tessera::planner
