#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "tessera/core/error.hpp"
#include "tessera/pipeline/stages.hpp"

namespace tessera {
namespace {

// Finds the least limit on a stage's cost by bisection, and then the least sum of squares within that limit by dynamic
// programming over the first so many stages and sections.
class Balancer {
 public:
  Balancer(std::span<const double> costs, int stages)
      : sections_(static_cast<int>(costs.size())), stages_(stages), before_(costs.size() + 1) {
    std::partial_sum(costs.begin(), costs.end(), before_.begin() + 1);
  }

  std::vector<int> starts() {
    // Stages whose costs differ only by the rounding of the sums count as equal.
    limit_ = least_limit() + 1e-13 * before_.back();
    squares_.assign(sections_ + 1, unreachable);
    squares_[0] = 0;
    int reached = 0;
    for (int stage = 0; stage < stages_; ++stage) {
      const Range begins = {stage, reached + 1};
      reached = std::min(farthest_end(reached, limit_), sections_ - (stages_ - 1 - stage));
      earlier_squares_ = squares_;
      best_begin_.emplace_back(sections_ - stages_ + 1);
      add_stage(stage, {stage + 1, reached + 1}, begins);
    }
    std::vector<int> starts(stages_);
    for (int stage = stages_, end = sections_; stage-- > 0;) end = starts[stage] = best_begin_[stage][end - stage - 1];
    return starts;
  }

 private:
  static constexpr double unreachable = std::numeric_limits<double>::infinity();

  double cost(int64_t begin, int64_t end) const { return before_[end] - before_[begin]; }

  int farthest_end(int begin, double limit) const {
    int end = begin;
    while (end < sections_ && cost(begin, end + 1) <= limit) ++end;
    return end;
  }

  double least_limit() const {
    double low = 0, high = before_.back();
    for (double middle = high / 2; low < middle && middle < high; middle = std::midpoint(low, high)) {
      int reached = 0;
      for (int stage = 0; stage < stages_; ++stage) reached = farthest_end(reached, middle);
      (reached == sections_ ? high : low) = middle;
    }
    return high;
  }

  // A stage that ends later never begins earlier, so the answer for the middle end divides the search in two.
  void add_stage(int stage, Range ends, Range begins) {
    if (ends.empty()) return;
    const int64_t end = std::midpoint(ends.begin, ends.end);
    int64_t best = begins.begin;
    squares_[end] = unreachable;
    for (int64_t begin = begins.begin; begin < std::min(begins.end, end); ++begin) {
      const double own = cost(begin, end), squares = earlier_squares_[begin] + own * own;
      if (own > limit_ || squares >= squares_[end]) continue;
      squares_[end] = squares;
      best = begin;
    }
    best_begin_[stage][end - stage - 1] = static_cast<int>(best);
    add_stage(stage, {ends.begin, end}, {begins.begin, best + 1});
    add_stage(stage, {end + 1, ends.end}, {best, begins.end});
  }

  int sections_, stages_;
  std::vector<double> before_;  // By section: the cost of all that precede it.
  double limit_ = 0;
  std::vector<double> squares_, earlier_squares_;  // By end: the least sum with the newest stage, and without it.
  std::vector<std::vector<int>> best_begin_;       // By stage and end, counted from the stage's earliest end.
};

std::vector<double> costs_of_sections(const Graph& graph) {
  std::vector<double> costs(graph.sections.size());
  for (const Node& node : graph.nodes) {
    const Cost cost = node.op->cost(graph.types(node.inputs));
    costs[node.section] += cost.forward + cost.backward;
  }
  return costs;
}

class RankBalancer {
 public:
  RankBalancer(std::span<const double> costs, const Schedule& schedule)
      : before_(costs.size() + 1), rank_of_(schedule.stages), ranks_(static_cast<int>(schedule.actions.size())) {
    std::partial_sum(costs.begin(), costs.end(), before_.begin() + 1);
    for (int rank = 0; rank < ranks_; ++rank) {
      for (const Action& action : schedule.actions[rank]) rank_of_[action.stage] = rank;
    }
  }

  std::vector<int> improved(std::vector<int> starts) const {
    starts.push_back(static_cast<int>(before_.size()) - 1);
    while (move_one_section(starts)) {
    }
    starts.pop_back();
    return starts;
  }

 private:
  // Coarse, so that blocks that differ only by the rounding of the sums count as equal.
  std::vector<int64_t> loads(const std::vector<int>& starts) const {
    std::vector<double> sums(ranks_);
    for (size_t stage = 0; stage < rank_of_.size(); ++stage)
      sums[rank_of_[stage]] += before_[starts[stage + 1]] - before_[starts[stage]];
    std::vector<int64_t> rounded(ranks_);
    std::ranges::transform(sums, rounded.begin(), [&](double sum) { return std::llround(1e9 * sum / before_.back()); });
    return rounded;
  }

  // Compared lexicographically: the ranks' loads in descending order, then the largest stage cost.
  std::vector<int64_t> imbalance(const std::vector<int>& starts) const {
    std::vector<int64_t> order = loads(starts);
    std::ranges::sort(order, std::greater());
    double slowest = 0;
    for (size_t stage = 0; stage < rank_of_.size(); ++stage)
      slowest = std::max(slowest, before_[starts[stage + 1]] - before_[starts[stage]]);
    order.push_back(std::llround(1e9 * slowest / before_.back()));
    return order;
  }

  // From a stage of a most loaded rank to a stage nearby, which shifts the cuts between them.
  bool move_one_section(std::vector<int>& starts) const {
    const std::vector<int64_t> now = loads(starts);
    const int stages = static_cast<int>(rank_of_.size()), reach = std::min(ranks_, 16);
    auto best = std::pair(imbalance(starts), starts);
    for (int from = 0; from < stages; ++from) {
      if (now[rank_of_[from]] < best.first.front() || starts[from + 1] - starts[from] < 2) continue;
      for (int to = std::max(from - reach, 0); to <= std::min(from + reach, stages - 1); ++to) {
        std::vector<int> moved = starts;
        for (int cut = std::min(from, to) + 1; cut <= std::max(from, to); ++cut) moved[cut] += to > from ? -1 : 1;
        if (std::vector<int64_t> found = imbalance(moved); found < best.first) best = {std::move(found), moved};
      }
    }
    return std::exchange(starts, best.second) != best.second;
  }

  std::vector<double> before_;  // By section: the cost of all that precede it.
  std::vector<int> rank_of_;    // By stage: the last that holds it.
  int ranks_;
};

}  // namespace

void require_sections(int64_t sections, int stages) {
  if (stages < 1) fail("a model cannot be cut into {} stages", stages);
  if (sections >= stages) return;
  refuse(
      "the model has {} sections (the embedding or input, each block or layer, and the head or loss), too few for {} "
      "stages; use at most {} stages, with a smaller parallel.pipeline or parallel.virtual_stages or a schedule with "
      "one stage a rank",
      sections, stages, sections);
}

std::vector<int> balanced_cuts(std::span<const double> section_costs, int stages) {
  require_sections(std::ssize(section_costs), stages);
  return Balancer(section_costs, stages).starts();
}

std::vector<int> balanced_cuts(const Graph& graph, const Schedule& schedule) {
  return balanced_cuts(costs_of_sections(graph), schedule);
}

std::vector<int> balanced_cuts(std::span<const double> section_costs, const Schedule& schedule) {
  std::vector<int> starts = balanced_cuts(section_costs, schedule.stages);
  if (schedule.stages == std::ssize(schedule.actions)) return starts;
  return RankBalancer(section_costs, schedule).improved(std::move(starts));
}

std::vector<int> cuts_from_layers(int64_t sections, std::span<const int64_t> layers, int stages) {
  require_sections(sections, stages);
  if (std::ssize(layers) != stages) {
    refuse(
        "parallel.stage_layers has {} counts, but the pipeline has {} stages, virtual ones included; give one for each",
        layers.size(), stages);
  }
  const int64_t blocks = sections - 2;
  if (const int64_t sum = std::accumulate(layers.begin(), layers.end(), int64_t{0}, checked_add); sum != blocks) {
    refuse("parallel.stage_layers adds up to {}; it must add up to the model's {} layers", sum, blocks);
  }
  std::vector<int> starts;
  int64_t next = 1;
  for (int stage = 0; stage < stages; ++stage) {
    const bool outer = stage == 0 || stage == stages - 1;
    if (layers[stage] < (outer ? 0 : 1)) {
      refuse(
          "parallel.stage_layers gives stage {} (counted from 0) {} layers; each needs at least 1, but for the first "
          "and the last, which hold the embedding and the head",
          stage, layers[stage]);
    }
    starts.push_back(stage == 0 ? 0 : static_cast<int>(next));
    next += layers[stage];
  }
  return starts;
}

}  // namespace tessera
