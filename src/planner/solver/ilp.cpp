// The only file that knows CBC.
#include <CbcModel.hpp>
#include <CoinPackedMatrix.hpp>
#include <OsiClpSolverInterface.hpp>
#include <algorithm>

#include "cost_graph.hpp"

namespace tessera::planner {
namespace {

// A binary column for each option, and a column for each pair of options on an edge, whose rows and columns sum to
// those. The pair columns are then integral without being declared so.
class Problem {
 public:
  Problem(const CostGraph& graph, std::optional<double> budget) : graph_(graph) {
    for (const auto& options : graph.vertices) {
      first_column_.push_back(columns());
      const int row = add_row(1, 1);
      for (const CostGraph::Option& option : options) set(row, add_column(option.seconds), 1);
    }
    binaries_ = columns();
    for (const auto& [ends, table] : graph.edges()) add_edge(ends, table);
    if (budget) add_budget(*budget);
    // The solver's tolerances are absolute.
    const double scale = 1e6 / std::max(std::ranges::max(seconds_), 1e-100);
    for (double& seconds : seconds_) seconds *= scale;
  }

  std::optional<CostGraph::Choice> solve() const {
    OsiClpSolverInterface relaxation;
    relaxation.messageHandler()->setLogLevel(0);
    const CoinPackedMatrix matrix(true, entry_rows_.data(), entry_columns_.data(), entries_.data(),
                                  static_cast<int>(entries_.size()));
    const std::vector<double> ones(seconds_.size(), 1);
    relaxation.loadProblem(matrix, nullptr, ones.data(), seconds_.data(), least_.data(), most_.data());
    for (int column = 0; column < binaries_; ++column) relaxation.setInteger(column);
    CbcModel model(relaxation);
    model.setLogLevel(0);
    model.setNumberStrong(0);
    model.setNumberBeforeTrust(0);
    model.setCutoffIncrement(1e-6);
    model.setMaximumNodes(std::max((1 << 19) / columns(), 32));
    model.branchAndBound();
    const double* solution = model.bestSolution();
    if (solution == nullptr) return std::nullopt;
    CostGraph::Choice choice;
    for (size_t vertex = 0; vertex < graph_.vertices.size(); ++vertex) {
      const double* own = solution + first_column_[vertex];
      choice.push_back(static_cast<int>(std::max_element(own, own + graph_.vertices[vertex].size()) - own));
    }
    return choice;
  }

 private:
  int columns() const { return static_cast<int>(seconds_.size()); }

  int add_column(double seconds) {
    seconds_.push_back(seconds);
    return columns() - 1;
  }

  int add_row(double least, double most) {
    least_.push_back(least);
    most_.push_back(most);
    return static_cast<int>(least_.size()) - 1;
  }

  void set(int row, int column, double value) {
    entry_rows_.push_back(row);
    entry_columns_.push_back(column);
    entries_.push_back(value);
  }

  // Adds a row for each option, and returns the first.
  int add_option_rows(int vertex) {
    const auto first = static_cast<int>(least_.size());
    for (int option = 0; option < std::ssize(graph_.vertices[vertex]); ++option)
      set(add_row(0, 0), first_column_[vertex] + option, -1);
    return first;
  }

  void add_edge(std::pair<int, int> ends, const CostGraph::Table& table) {
    const int first_rows = add_option_rows(ends.first), second_rows = add_option_rows(ends.second);
    for (int i = 0; i < std::ssize(table); ++i) {
      for (int j = 0; j < std::ssize(table[i]); ++j) {
        const int column = add_column(table[i][j]);
        set(first_rows + i, column, 1);
        set(second_rows + j, column, 1);
      }
    }
  }

  void add_budget(double budget) {
    const double scale = 1e3 / std::max(budget, 1.0);
    const int row = add_row(-COIN_DBL_MAX, budget * scale);
    for (size_t vertex = 0; vertex < graph_.vertices.size(); ++vertex) {
      int column = first_column_[vertex];
      for (const CostGraph::Option& option : graph_.vertices[vertex]) set(row, column++, option.bytes * scale);
    }
  }

  const CostGraph& graph_;
  std::vector<int> first_column_;  // By vertex.
  int binaries_ = 0;
  std::vector<double> seconds_, least_, most_, entries_;
  std::vector<int> entry_rows_, entry_columns_;
};

}  // namespace

std::optional<CostGraph::Choice> solve_ilp(const CostGraph& graph, std::optional<double> budget) {
  double least = 0;
  for (const auto& options : graph.vertices) least += std::ranges::min(options, {}, &CostGraph::Option::bytes).bytes;
  if (budget && least > *budget) return std::nullopt;
  return graph.vertices.empty() ? CostGraph::Choice{} : Problem(graph, budget).solve();
}

}  // namespace tessera::planner
