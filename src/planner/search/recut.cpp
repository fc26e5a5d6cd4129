// Cuts that balance time ignore memory, recomputation, messages and the pipeline's ramps. This moves them a few
// sections at a time while the estimate improves.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "../tuning.hpp"
#include "candidate.hpp"

namespace tessera::planner {
namespace {

class CutMover {
 public:
  CutMover(const Recipe& recipe, const Budget& budget, std::span<const double> gaps, bool for_memory)
      : recipe_(recipe), budget_(budget), gaps_(gaps), for_memory_(for_memory) {}

  struct Score {
    double overflow = 0, seconds = 0;
    std::vector<double> burdens;  // By rank: its fullness if some rank overflows, and otherwise its time.

    bool beats(const Score& other) const {
      return std::abs(overflow - other.overflow) > 1e-9 ? overflow < other.overflow
                                                        : seconds < other.seconds * (1 - 1e-9);
    }
  };

  Score score(ParallelLayout& layout) const {
    const Amounts amounts = recipe_.amounts(layout, budget_, gaps_);
    const Estimate estimate =
        for_memory_ ? layout.estimate_memory(recipe_.placement, amounts) : layout.estimate(recipe_.placement, amounts);
    Score found;
    double powers = 0;
    for (size_t rank = 0; rank < estimate.ranks.size(); ++rank) {
      const auto [device, host, seconds, room] = estimate.ranks[rank];
      const double full = budget_.fullness(device + (gaps_.empty() ? 0 : gaps_[rank]), host);
      // For memory's sake alone, it leaves all the room that it can for what the estimate misses.
      found.overflow += for_memory_ ? std::pow(full, 16) : std::pow(std::max(full, 1.0), 2) - 1;
      found.burdens.push_back(full);
      powers += std::pow(seconds, 8);
    }
    // The second term rewards relief for one of several busiest ranks.
    found.seconds = estimate.seconds() + std::pow(powers, 1.0 / 8) / 16;
    if (found.overflow == 0) std::ranges::transform(estimate.ranks, found.burdens.begin(), &Estimate::Rank::seconds);
    return found;
  }

  // Among few stages, from any to any. Among many, from the most burdened rank's to those nearby or least burdened.
  static std::vector<std::vector<int>> moves(const ParallelLayout& layout, const Score& now) {
    const std::vector<int>& starts = layout.plan().stage_starts;
    const auto stages = static_cast<int>(starts.size());
    std::vector<int> order(now.burdens.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int rank) { return now.burdens[rank]; });
    const auto is_on = [&](int stage, int rank) {
      return std::ranges::binary_search(layout.holders().stages[rank], stage);
    };
    std::vector<std::vector<int>> found;
    for (int from = 0; from < stages; ++from) {
      const int size = (from + 1 < stages ? starts[from + 1] : layout.model().sections()) - starts[from];
      const bool few = stages <= tuning::few_stages;
      for (int to = 0; to < stages && (few || is_on(from, order.back())); ++to) {
        const bool receives = few || std::abs(to - from) == 1 || is_on(to, order[0]) || is_on(to, order[1]);
        const int most = layout.model().is_layered() && std::abs(to - from) == 1 ? tuning::most_layers_moved : 1;
        for (int count = 1; receives && to != from && count <= most && count < size; ++count) {
          std::vector<int>& moved = found.emplace_back(starts);
          for (int cut = std::min(from, to) + 1; cut <= std::max(from, to); ++cut)
            moved[cut] += to > from ? -count : count;
        }
      }
    }
    return found;
  }

 private:
  const Recipe& recipe_;
  const Budget& budget_;
  std::span<const double> gaps_;
  bool for_memory_;
};

// The first stages finish last, when no work is left to hide the sums of their gradients. Shorter ones can then win,
// though each single move towards them loses.
std::vector<int> tapered_cuts(const ParallelLayout& layout) {
  std::vector<int> starts = layout.plan().stage_starts;
  for (size_t stage = 1; stage < starts.size(); ++stage) {
    const double share = static_cast<double>(stage) / static_cast<double>(starts.size());
    starts[stage] = std::max(starts[stage - 1] + 1, static_cast<int>(starts[stage] * std::sqrt(share)));
  }
  return starts;
}

}  // namespace

std::vector<std::vector<int>> nearby_cuts(const Candidate& candidate) {
  CutMover::Score now;
  for (const Estimate::Rank& rank : candidate.estimate.ranks) now.burdens.push_back(rank.seconds);
  return CutMover::moves(*candidate.layout, now);
}

std::optional<ParallelLayout> recut(ParallelLayout& layout, const Recipe& recipe, const Budget& budget,
                                    std::span<const double> gaps, bool for_memory, const int64_t& effort) {
  const CutMover mover(recipe, budget, gaps, for_memory);
  const int64_t limit = effort + tuning::most_effort_of_recut;
  std::optional<ParallelLayout> best;
  CutMover::Score least = mover.score(layout);
  const auto improves = [&](std::vector<int> starts) {
    if (effort > limit) return false;
    ParallelLayout moved = layout.with_cuts(std::move(starts));
    CutMover::Score found = mover.score(moved);
    if (!found.beats(least)) return false;
    least = std::move(found);
    best.emplace(std::move(moved));
    return true;
  };
  const auto descend = [&] {
    for (bool improved = true; std::exchange(improved, false);) {
      for (std::vector<int>& starts : CutMover::moves(best ? *best : layout, least))
        improved = improves(std::move(starts)) || improved;
    }
  };
  descend();
  if (!for_memory && layout.plan().mesh.data() > 1 && layout.model().is_layered() && improves(tapered_cuts(layout)))
    descend();
  return best;
}

}  // namespace tessera::planner
