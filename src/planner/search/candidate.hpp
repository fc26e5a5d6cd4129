#pragma once

#include <memory>
#include <optional>

#include "agenda.hpp"
#include "catalogue.hpp"

namespace tessera::planner {

// A placement, and how much to recompute with it.
struct Recipe {
  enum : int { least = -1, selective = -2, leanest = -3 };

  PlacementOptions placement;
  int goal = least;  // Or else one of the layout's goals for the state.

  // `gaps` are the bytes that each rank is known to need beyond its estimate, if any are.
  Amounts amounts(ParallelLayout& layout, const Budget& budget, std::span<const double> gaps = {}) const;
};

// A plan that has been estimated.
struct Candidate {
  std::shared_ptr<ParallelLayout> layout;
  Recipe recipe;
  Amounts amounts;
  Estimate estimate;
  bool small_chunks = false;

  bool fits = true;  // As far as is known.
  // Once it is lowered.
  std::optional<int64_t> device_bytes;
  std::optional<double> seconds;

  Plan plan() const;
};

// The layout with cuts near its own under which the recipe is fastest, or comes closest to fitting. Nothing if its own
// are the best. With `for_memory`, only the memory counts.
std::optional<ParallelLayout> recut(ParallelLayout& layout, const Recipe& recipe, const Budget& budget,
                                    std::span<const double> gaps, bool for_memory, const int64_t& effort);

// The cuts that are one such move away from the candidate's.
std::vector<std::vector<int>> nearby_cuts(const Candidate& candidate);

// The winner's nearest rivals on its own mesh, and the best plan on each of the next meshes, with why they lost.
std::vector<Alternative> list_alternatives(const Candidate& winner, const std::deque<Candidate>& candidates);
inline constexpr size_t runners_up_on_same_mesh = 3, runners_up_on_other_meshes = 5;

// The plan that needs least memory, or the first that is found to fit.
PlannedModel leanest_plan(Catalogue& catalogue, const std::vector<Plan>& configs, Fill fill);
// A sentence on the fewest ranks, each with as much memory, on which the model fits.
std::string advise_on_ranks(Catalogue& catalogue);

}  // namespace tessera::planner
