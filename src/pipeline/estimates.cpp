#include <algorithm>

#include "generators.hpp"
#include "tessera/core/arithmetic.hpp"

namespace tessera::pipeline {
namespace {

// With few microbatches, the step time is bounded by the first one's forward and backward passes through all stages.
// `path` is the share of a microbatch's work that lies on that critical path.
double at_least_the_path(double idle, const Counts& counts, double path) {
  const double followers = (counts.microbatches - 1) * path / counts.virtual_stages;
  return std::max(idle, counts.ranks * path + followers + (1 - path) / counts.virtual_stages - counts.microbatches);
}

double ramp(const Counts& counts) { return static_cast<double>(counts.ranks - 1) / counts.virtual_stages; }

}  // namespace

Figures estimate_fill_drain(const Counts& counts, int /*rank*/) {
  return {at_least_the_path(ramp(counts), counts, 1), counts.microbatches * counts.virtual_stages};
}

Figures estimate_one_forward_one_backward(const Counts& counts, int rank) {
  return {ramp(counts), std::min(counts.microbatches, counts.ranks - rank)};
}

Figures estimate_interleaved(const Counts& counts, int rank) {
  if (counts.virtual_stages == 1) return estimate_one_forward_one_backward(counts, rank);
  const auto round =
      static_cast<int>(ceil_divide(counts.microbatches, std::max(counts.microbatches / counts.ranks, 1)));
  const int lead = (counts.virtual_stages - 1) * round + 2 * (counts.ranks - 1 - rank);
  return {at_least_the_path(ramp(counts), counts, 1), std::min(counts.microbatches * counts.virtual_stages, lead + 1)};
}

Figures estimate_chimera(const Counts& counts, int rank) {
  const auto units = static_cast<double>(ceil_divide(counts.microbatches, counts.ranks));
  const int odd = counts.microbatches % 2;  // An unpaired microbatch costs as much as a pair.
  const double unfilled = units - static_cast<double>(counts.microbatches + odd) / counts.ranks;
  const double idle = odd + (counts.ranks - 2) * ((units + 1) / 3 + unfilled / 2);
  const int from_end = std::min(rank, counts.ranks - 1 - rank);
  return {idle, std::min(counts.microbatches, counts.ranks / 2 + 1 + from_end)};
}

Figures estimate_zero_bubble_h1(const Counts& counts, int /*rank*/) {
  return {at_least_the_path(ramp(counts) / 3, counts, 2.0 / 3), std::min(counts.microbatches, counts.ranks)};
}

Figures estimate_zero_bubble_v(const Counts& counts, int /*rank*/) {
  const double missing = std::clamp(2 * counts.ranks - 1 - counts.microbatches, 0, counts.ranks - 1);
  return {at_least_the_path(ramp(counts) / 3 + missing / 6, counts, 2.0 / 3),
          2 * std::min(counts.microbatches, counts.ranks)};
}

}  // namespace tessera::pipeline
