#pragma once

#include <string>
#include <vector>

#include "tessera/pipeline/schedule.hpp"

namespace tessera {

// At the textbook's costs. The unit of time is one microbatch's forward pass through a rank's share of the model,
// and the unit of memory is the activations that this leaves.
struct ScheduleFigures {
  double makespan = 0;
  double bubble = 0;                     // The share of the ranks' time that is idle.
  std::vector<double> peak_activations;  // By rank.
};

ScheduleFigures figures_of(const Schedule& schedule);

// A row for each stage of each rank, with time running to the right and wrapped to fit `columns`. Where that would
// be too long to read, a line that says so.
std::string draw_chart(const Schedule& schedule, int columns);

}  // namespace tessera
