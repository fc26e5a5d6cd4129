#pragma once

#include <optional>
#include <span>
#include <vector>

#include "../cost/estimate.hpp"
#include "../parts.hpp"

namespace tessera::planner {

// A candidate that has been lowered.
struct Trial {
  const Candidate* candidate = nullptr;
  std::optional<double> seconds;  // None if it does not fit.
  int64_t device_bytes = 0;
  std::vector<double> corrections;  // See estimate_step.
};

std::string sharding_of(const PlanRequest& request, const Candidate& candidate);

// The winner's nearest rivals on its own mesh, and the best plan on each of the next meshes, with why they lost.
std::vector<Alternative> list_alternatives(const PlanRequest& request, const Budget& budget, const Trial& winner,
                                           std::span<const Trial> trials, std::span<const Candidate> candidates);

}  // namespace tessera::planner
