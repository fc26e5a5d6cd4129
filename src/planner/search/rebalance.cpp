#include <algorithm>
#include <cmath>

#include "../cost/estimate.hpp"

namespace tessera::planner {
namespace {

constexpr int64_t most_work = 1 << 19;  // Estimates times sections.

// What each pipeline rank needs beyond the goal, largest first; then the step's time, which breaks ties.
using Overflow = std::pair<std::vector<double>, double>;

Overflow overflow_of(const Candidate& candidate, const Cluster& rates, bool training, double goal) {
  DetailedEstimate found = estimate_step(candidate, rates, training);
  // Coarse, so that blocks that differ only by the rounding of the sums count as equal.
  for (double& bytes : found.device_bytes) bytes = std::ceil(std::max(bytes - goal, 0.0) / 256);
  std::ranges::sort(found.device_bytes, std::greater());
  return {std::move(found.device_bytes), found.estimate.seconds()};
}

}  // namespace

// Moves one section at a time from a stage of the fullest pipeline rank to another stage, shifting the cuts between.
std::shared_ptr<const Cuts> rebalance_cuts(Candidate candidate, const Cluster& rates, bool training, double goal) {
  candidate.placement.device_bytes = 0;  // So that the estimate is the least that a rank needs.
  const auto sections = static_cast<int>(candidate.model->sections.size());
  const auto stages = static_cast<int>(candidate.cuts->starts.size());
  std::shared_ptr<const Cuts> best = candidate.cuts;
  Overflow least = overflow_of(candidate, rates, training, goal);
  int64_t work = 0;
  for (std::shared_ptr<const Cuts> now; now != best && least.first.front() > 0 && work < most_work;) {
    candidate.cuts = now = best;
    const std::vector<double> bytes = estimate_step(candidate, rates, training).device_bytes;
    for (const int from : now->stages[std::ranges::max_element(bytes) - bytes.begin()]) {
      if ((from + 1 < stages ? now->starts[from + 1] : sections) - now->starts[from] < 2) continue;
      for (int to = 0; to < stages && work < most_work; ++to, work += sections) {
        Cuts moved = *now;
        for (int cut = std::min(from, to) + 1; cut <= std::max(from, to); ++cut)
          moved.starts[cut] += to > from ? -1 : 1;
        candidate.cuts = std::make_shared<Cuts>(std::move(moved));
        Overflow found = overflow_of(candidate, rates, training, goal);
        if (found.first >= least.first && (found.first > least.first || best == now || found.second >= least.second))
          continue;
        least = std::move(found);
        best = candidate.cuts;
      }
    }
  }
  return best;
}

}  // namespace tessera::planner
