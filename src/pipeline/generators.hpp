#pragma once

#include <vector>

#include "tessera/pipeline/schedule.hpp"

// A generator gives one rank's actions, for counts that its row in the table of schedules allows.
namespace tessera::pipeline {

struct Counts {
  int ranks = 1;
  int microbatches = 1;
  int virtual_stages = 1;
};

std::vector<Action> fill_drain(const Counts& counts, int rank);
std::vector<Action> one_forward_one_backward(const Counts& counts, int rank);
std::vector<Action> interleaved(const Counts& counts, int rank);
std::vector<Action> chimera(const Counts& counts, int rank);
std::vector<Action> zero_bubble_h1(const Counts& counts, int rank);
std::vector<Action> zero_bubble_v(const Counts& counts, int rank);

// One rank's closed-form figures: see ScheduleEstimate.
struct Figures {
  double idle = 0;
  int held = 0;
};

Figures estimate_fill_drain(const Counts& counts, int rank);
Figures estimate_one_forward_one_backward(const Counts& counts, int rank);
Figures estimate_interleaved(const Counts& counts, int rank);
Figures estimate_chimera(const Counts& counts, int rank);
Figures estimate_zero_bubble_h1(const Counts& counts, int rank);
Figures estimate_zero_bubble_v(const Counts& counts, int rank);

}  // namespace tessera::pipeline
