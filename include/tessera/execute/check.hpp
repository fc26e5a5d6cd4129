#pragma once

#include <optional>
#include <set>
#include <string>

#include "tessera/execute/executor.hpp"
#include "tessera/planner/planner.hpp"
#include "tessera/setup/run_setup.hpp"

namespace tessera {

// The same on every rank, but for the counts, which are the rank's own.
struct CheckReport {
  std::string failure;  // The first: what is wrong, and on which rank, host and device. Empty if the check has passed.
  // Of the miniature, relative to the reference: the worst loss, and the worst tensor by norm. Both are missing for a
  // model that has no miniature.
  std::optional<double> loss_error, gradient_error;
  std::set<std::string> avoided_paths;  // Those that failed, and that the device now does without.
  std::set<std::string> choices;        // How the device runs the kernels at their real sizes.
  int64_t kernels = 0;                  // Compared whole, at the miniature's sizes.
  int64_t sampled_kernels = 0;          // Compared in samples, at the real sizes.
  int64_t untried_kernels = 0;          // At the real sizes they would have taken too long.
  int64_t collectives = 0;
  double seconds = 0;
};

// Collective. Compares this job's kernels, communicators and layout with the reference, and logs the outcome. It frees
// the executor's arenas.
CheckReport check_plan(const PlanRequest& request, const PlannedModel& model, Device& device, Executor& executor,
                       const Job& job);

// Collective. Plans as training does and checks that plan, without allocating the model.
CheckReport check_deck(const RunSetup& setup, const Job& job);

}  // namespace tessera
