#include "tessera/pipeline/schedule.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "generators.hpp"
#include "tessera/core/arithmetic.hpp"
#include "tessera/core/error.hpp"

namespace tessera {
namespace {

constexpr int most_stages = 8192;
constexpr int most_forward_passes = 1 << 22;

struct Kind {
  std::string_view name;
  std::vector<Action> (*generate)(const pipeline::Counts&, int rank);
  pipeline::Pattern (*pattern)(const pipeline::Counts&);
  int plainness;  // A planner prefers the lower number.
  int virtual_stages = 1;
  bool any_virtual_stages = false;
  // Two pipelines in opposite directions: each needs a microbatch, and no rank may be the middle of both.
  bool opposed = false;
  // Each stage takes all microbatches in a row, which saves fetching its state even on one rank.
  bool breadth_first = false;
};

constexpr std::array<Kind, 6> kinds = {{
    {.name = "fill_drain",
     .generate = pipeline::fill_drain,
     .pattern = pipeline::pattern_of_fill_drain,
     .plainness = 1,
     .any_virtual_stages = true,
     .breadth_first = true},
    {.name = "1f1b",
     .generate = pipeline::one_forward_one_backward,
     .pattern = pipeline::pattern_of_one,
     .plainness = 0},
    {.name = "interleaved",
     .generate = pipeline::interleaved,
     .pattern = pipeline::pattern_of_interleaved,
     .plainness = 2,
     .virtual_stages = 2,
     .any_virtual_stages = true},
    {.name = "chimera",
     .generate = pipeline::chimera,
     .pattern = pipeline::pattern_of_chimera,
     .plainness = 5,
     .opposed = true},
    {.name = "zb_h1", .generate = pipeline::zero_bubble_h1, .pattern = pipeline::pattern_of_one, .plainness = 3},
    {.name = "zb_v",
     .generate = pipeline::zero_bubble_v,
     .pattern = pipeline::pattern_of_one,
     .plainness = 4,
     .virtual_stages = 2},
}};

const Kind& find_kind(const std::string& name) {
  for (const Kind& kind : kinds) {
    if (kind.name == name) return kind;
  }
  refuse("unknown schedule '{}'; it must be one of {}", name, fmt::join(schedule_names(), ", "));
}

int least_microbatches(const Kind& kind) { return kind.opposed ? 2 : 1; }

void check_ranks(const Kind& kind, const ScheduleRequest& request) {
  const int ranks = request.ranks;
  if (ranks < 1) refuse("a pipeline needs at least 1 rank, not {}", ranks);
  if (!kind.opposed || ranks % 2 == 0) return;
  refuse("schedule {} needs an even number of pipeline ranks, not {}; use {} ranks{}", kind.name, ranks,
         ranks == 1 ? "2" : fmt::format("{} or {}", ranks - 1, int64_t{ranks} + 1),
         request.microbatches < least_microbatches(kind) ? " and 2 microbatches" : "");
}

pipeline::Counts counts_of(const ScheduleRequest& request) {
  return {request.ranks, request.microbatches, stage_count(request) / request.ranks};
}

}  // namespace

char letter_of(Pass pass) { return std::string_view("FBIW").at(static_cast<size_t>(pass)); }

std::string describe(const Action& action) {
  return fmt::format("{}{} of stage {}", letter_of(action.pass), action.microbatch, action.stage);
}

bool Schedule::splits_backward() const {
  for (const std::vector<Action>& own : actions) {
    for (const Action& action : own) {
      if (action.pass != Pass::forward) return action.pass != Pass::backward;
    }
  }
  return false;
}

std::vector<std::string> schedule_names() {
  std::vector<std::string> names(kinds.size());
  std::ranges::transform(kinds, names.begin(), &Kind::name);
  return names;
}

int stage_count(const ScheduleRequest& request) {
  const Kind& kind = find_kind(request.name);
  check_ranks(kind, request);
  const int virtual_stages = request.virtual_stages.value_or(kind.virtual_stages);
  if (!kind.any_virtual_stages && virtual_stages != kind.virtual_stages) {
    refuse(
        "schedule {} cannot take {} virtual stages; use {}, leave the count out, or choose interleaved or fill_drain",
        kind.name, virtual_stages, kind.virtual_stages);
  }
  if (virtual_stages < 1) refuse("a rank needs at least 1 virtual stage, not {}", virtual_stages);
  const int64_t stages = int64_t{request.ranks} * virtual_stages;
  if (stages > most_stages) {
    refuse("a pipeline of {} stages is past the limit of {}; use fewer ranks or virtual stages", stages, most_stages);
  }
  return static_cast<int>(stages);
}

bool repeats_stages(const ScheduleRequest& request) { return find_kind(request.name).opposed; }

int usable_microbatches(const ScheduleRequest& request) {
  stage_count(request);
  return std::max(request.microbatches, least_microbatches(find_kind(request.name)));
}

Schedule make_schedule(const ScheduleRequest& request) {
  if (const int usable = usable_microbatches(request); usable != request.microbatches) {
    refuse("schedule {} needs more microbatches than {}; use {} or more", request.name, request.microbatches, usable);
  }
  const Kind& kind = find_kind(request.name);
  Schedule schedule{.stages = stage_count(request), .microbatches = request.microbatches};
  if (request.microbatches > most_forward_passes / schedule.stages) {
    refuse("{} microbatches through {} stages are past the limit of {} in all; use at most {} microbatches",
           request.microbatches, schedule.stages, most_forward_passes, most_forward_passes / schedule.stages);
  }
  const pipeline::Counts counts = counts_of(request);
  for (int rank = 0; rank < request.ranks; ++rank) schedule.actions.push_back(kind.generate(counts, rank));
  return schedule;
}

std::vector<ScheduleRequest> schedule_candidates(int ranks, const std::optional<std::string>& name,
                                                 std::optional<int> virtual_stages, int most_virtual_stages) {
  std::vector<ScheduleRequest> found;
  for (const Kind& kind : kinds) {
    const bool plainest = kind.plainness == 0;
    if (name ? *name != kind.name : ranks == 1 && !plainest && !kind.breadth_first) continue;
    if (!name && !kind.any_virtual_stages && virtual_stages.value_or(kind.virtual_stages) != kind.virtual_stages)
      continue;
    const bool any = kind.any_virtual_stages && !virtual_stages && (ranks > 1 || kind.breadth_first);
    const int least = virtual_stages.value_or(kind.virtual_stages);
    for (int stages = least; stages <= (any ? std::max(least, most_virtual_stages) : least); ++stages) {
      // Nothing tells these apart from the plainest.
      if (!name && !plainest && (ranks * stages == 1 || stages < kind.virtual_stages)) continue;
      found.push_back({std::string(kind.name), ranks, least_microbatches(kind), stages});
    }
  }
  if (name && found.empty()) find_kind(*name);
  std::ranges::stable_sort(found, {}, plainness_of);
  return found;
}

int plainness_of(const ScheduleRequest& request) { return find_kind(request.name).plainness; }
int period_of(const ScheduleRequest& request) { return find_kind(request.name).pattern(counts_of(request)).period; }

std::vector<Shortening> shortenings(const ScheduleRequest& request) {
  const auto [period, irregular] = find_kind(request.name).pattern(counts_of(request));
  const int64_t all = request.microbatches;
  std::vector<Shortening> found;
  // A turn is as long as a microbatch's way through the pipeline, and about that many come before it and after it.
  for (int64_t least = request.ranks; least < all / 2; least = round_up(least, period) + ceil_divide(least, 2)) {
    Shortening best{request.microbatches};
    for (int64_t turn = round_up(least, period); turn < 2 * round_up(least, period); turn += period) {
      const int64_t repeats = (all - irregular - 2 * turn - std::min<int64_t>(period, request.ranks)) / turn;
      if (repeats > 0 && all - repeats * turn < best.microbatches)
        best = {static_cast<int>(all - repeats * turn), static_cast<int>(turn), static_cast<int>(repeats + 1)};
    }
    if (3 * int64_t{best.microbatches} <= 2 * all) found.push_back(best);
  }
  return found;
}

Schedule forward_only(const Schedule& schedule) {
  Schedule result = schedule;
  for (std::vector<Action>& own : result.actions) {
    std::erase_if(own, [](const Action& action) { return action.pass != Pass::forward; });
  }
  return result;
}

std::vector<int> peak_activations(const Schedule& schedule) {
  std::vector<int> peaks;
  for (const std::vector<Action>& own : schedule.actions) {
    int held = 0, peak = 0;
    for (const Action& action : own) {
      if (action.pass == Pass::forward) peak = std::max(peak, ++held);
      if (action.pass == Pass::backward || action.pass == Pass::weight_gradient) --held;
    }
    peaks.push_back(peak);
  }
  return peaks;
}

}  // namespace tessera
