#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tessera/program/pass.hpp"

namespace tessera {

// A rank takes one microbatch through one stage. Stages are numbered in the model's order.
struct Action {
  Pass pass = Pass::forward;
  int stage = 0;
  int microbatch = 0;
  auto operator<=>(const Action&) const = default;
};

// F, B, I or W.
char letter_of(Pass pass);
// Such as "F3 of stage 1".
std::string describe(const Action& action);

// A rank here is a pipeline rank. A schedule splits either every backward pass or none. All passes of a microbatch
// through a stage are on one rank, where each pass of a stage takes its microbatches in ascending order.
struct Schedule {
  int stages = 1;
  int microbatches = 1;
  std::vector<std::vector<Action>> actions;  // By rank, in order.

  bool splits_backward() const;
};

struct ScheduleRequest {
  std::string name = "1f1b";
  int ranks = 1;
  int microbatches = 1;
  std::optional<int> virtual_stages;  // Empty: the schedule's own default.
};

std::vector<std::string> schedule_names();

// Refuses an unknown name, and counts that the schedule cannot take, with the nearest that it can.
Schedule make_schedule(const ScheduleRequest& request);
// The least count from request.microbatches on that the schedule takes. Refuses as above where no count would help.
int usable_microbatches(const ScheduleRequest& request);
// How many stages the model is cut into.
int stage_count(const ScheduleRequest& request);
// Whether two ranks hold each stage.
bool repeats_stages(const ScheduleRequest& request);

// What a planner may try on so many ranks, given what the deck pins: the plainest first, each with the fewest
// microbatches that it takes. Some may still be refused.
std::vector<ScheduleRequest> schedule_candidates(int ranks, const std::optional<std::string>& name,
                                                 std::optional<int> virtual_stages, int most_virtual_stages);
// 0 for the plainest schedule.
int plainness_of(const ScheduleRequest& request);
// The microbatches in which a rank goes through all its stages once, in a long step.
int period_of(const ScheduleRequest& request);

// A step of fewer microbatches, which becomes the whole one if a stretch of `period` of them runs `turns` times.
struct Shortening {
  int microbatches = 0, period = 0, turns = 1;
};
// Those that may have such a stretch, with ever longer turns. See find_steady_span.
std::vector<Shortening> shortenings(const ScheduleRequest& request);

// The same stages on the same ranks, without the backward passes.
Schedule forward_only(const Schedule& schedule);

// By rank: the most pairs of a stage and a microbatch whose activations it holds at once. It holds them from the
// forward pass until the weight gradient is done.
std::vector<int> peak_activations(const Schedule& schedule);

}  // namespace tessera
