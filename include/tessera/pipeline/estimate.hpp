#pragma once

#include <vector>

#include "tessera/pipeline/schedule.hpp"

namespace tessera {

// A schedule's figures in closed form, for a planner that weighs thousands of them.
struct ScheduleEstimate {
  double idle = 0;        // In units of one rank's work on one microbatch, with equal stages and free messages.
  std::vector<int> held;  // As peak_activations.
};

ScheduleEstimate estimate_schedule(const ScheduleRequest& request);

}  // namespace tessera
