#pragma once

#include "tessera/planner/planner.hpp"

// What a job measures before it settles on a plan.
namespace tessera {

inline constexpr double negligible_step_seconds = 0.01;  // Links cannot be measured finely enough to improve on it.
// Not with a cluster file, nor for a run that is over in about the time that measuring takes.
bool worth_measuring(const PlanRequest& request, const PlannedModel& model);
// Whether measured rates could lead to another plan than the typical ones have.
bool choice_needs_rates(const PlanRequest& request, const PlannedModel& model);
// Whether what libraries take must be measured, because it could change the plan.
bool worth_rehearsing(const PlanRequest& request, const PlannedModel& model);
// For a job that is to be checked at all. `here` identifies its executable, cards and libraries.
bool check_is_due(std::optional<bool> wanted, const PlannedModel& model, const std::string& here);
// Whether the second step has a communicator, or a kind of collective on one, that the first lacks.
bool communicates_otherwise(const JobProgram& rehearsed, const JobProgram& step);

}  // namespace tessera
