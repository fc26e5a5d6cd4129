#include "tessera/pipeline/timeline.hpp"

#include <algorithm>
#include <numeric>
#include <optional>

#include "tessera/core/error.hpp"

namespace tessera {
namespace {

class TimelineBuilder {
 public:
  TimelineBuilder(const Schedule& schedule, const std::function<int64_t(const Action&)>& ticks)
      : schedule_(schedule), ticks_(ticks), passes_(passes_of(schedule)), spans_(schedule.actions.size()) {
    states_.resize(passes_.size() * schedule.stages * schedule.microbatches);
  }

  std::vector<std::vector<Span>> play() {
    for (int rank = 0; rank < ranks(); ++rank) {
      for (const Action& action : schedule_.actions[rank]) enter(action, rank);
    }
    std::vector<int> ready(ranks());
    std::iota(ready.begin(), ready.end(), 0);
    while (!ready.empty()) {
      const int rank = ready.back();
      ready.pop_back();
      advance(rank, ready);
    }
    check_complete();
    if (const std::string waits = draw_waits(); !waits.empty()) fail("the schedule deadlocks{}", waits);
    return std::move(spans_);
  }

 private:
  static constexpr int nowhere = -1;

  struct State {
    int rank = nowhere;
    int waiting_rank = nowhere;  // Only one other rank needs an action's result.
    int64_t finish = 0;          // 0 until it has run.
  };

  static std::vector<Pass> passes_of(const Schedule& schedule) {
    if (schedule.splits_backward()) return {Pass::forward, Pass::input_gradient, Pass::weight_gradient};
    for (const std::vector<Action>& own : schedule.actions) {
      if (std::ranges::count(own, Pass::backward, &Action::pass) > 0) return {Pass::forward, Pass::backward};
    }
    return {Pass::forward};
  }

  int ranks() const { return static_cast<int>(schedule_.actions.size()); }

  State& state_of(const Action& action) {
    const auto pass = std::ranges::find(passes_, action.pass) - passes_.begin();
    return states_[(pass * schedule_.stages + action.stage) * schedule_.microbatches + action.microbatch];
  }

  void enter(const Action& action, int rank) {
    if (action.stage < 0 || action.stage >= schedule_.stages || action.microbatch < 0 ||
        action.microbatch >= schedule_.microbatches) {
      fail("rank {} has {}, in a schedule of {} stages and {} microbatches", rank, describe(action), schedule_.stages,
           schedule_.microbatches);
    }
    if (std::ranges::count(passes_, action.pass) == 0) {
      fail("rank {} has {}, but a schedule splits every backward pass or none", rank, describe(action));
    }
    State& state = state_of(action);
    if (state.rank != nowhere) fail("{} is repeated, on ranks {} and {}", describe(action), state.rank, rank);
    state.rank = rank;
  }

  // Whatever else an action needs has finished before this one.
  std::optional<Action> prerequisite(const Action& action) const {
    const auto [pass, stage, microbatch] = action;
    if (pass == Pass::weight_gradient) return Action{Pass::input_gradient, stage, microbatch};
    if (pass == Pass::forward) return stage == 0 ? std::nullopt : std::optional(Action{pass, stage - 1, microbatch});
    return stage == schedule_.stages - 1 ? Action{Pass::forward, stage, microbatch}
                                         : Action{pass, stage + 1, microbatch};
  }

  // Runs a rank until it has to wait, and adds to `ready` those that were waiting for it.
  void advance(int rank, std::vector<int>& ready) {
    const std::vector<Action>& own = schedule_.actions[rank];
    std::vector<Span>& spans = spans_[rank];
    while (spans.size() < own.size()) {
      const Action& action = own[spans.size()];
      int64_t start = spans.empty() ? 0 : spans.back().finish;
      if (const std::optional<Action> needed = prerequisite(action)) {
        State& before = state_of(*needed);
        if (before.finish == 0) {
          if (before.rank != rank) before.waiting_rank = rank;
          return;
        }
        start = std::max(start, before.finish);
      }
      const int64_t ticks = ticks_(action);
      if (ticks <= 0) fail("{} takes {} ticks, which is not positive", describe(action), ticks);
      State& state = state_of(action);
      state.finish = start + ticks;
      spans.push_back({start, state.finish});
      if (state.waiting_rank != nowhere) ready.push_back(state.waiting_rank);
    }
  }

  void check_complete() {
    for (const Pass pass : passes_) {
      for (int stage = 0; stage < schedule_.stages; ++stage) {
        for (int microbatch = 0; microbatch < schedule_.microbatches; ++microbatch) {
          const Action action{pass, stage, microbatch};
          const int rank = state_of(action).rank, holder = state_of({Pass::forward, stage, microbatch}).rank;
          if (rank == nowhere) fail("{} is missing{}", describe(action), draw_waits());
          if (rank != holder) fail("{} is on rank {}, but its activations are on {}", describe(action), rank, holder);
        }
      }
    }
  }

  std::string draw_waits() const {
    std::string text;
    for (int rank = 0; rank < ranks(); ++rank) {
      if (spans_[rank].size() == schedule_.actions[rank].size()) continue;
      const Action& action = schedule_.actions[rank][spans_[rank].size()];
      text += fmt::format("\n  rank {}: {} waits for {}", rank, describe(action), describe(*prerequisite(action)));
    }
    return text;
  }

  const Schedule& schedule_;
  const std::function<int64_t(const Action&)>& ticks_;
  std::vector<Pass> passes_;
  std::vector<std::vector<Span>> spans_;
  std::vector<State> states_;
};

}  // namespace

std::vector<std::vector<Span>> timeline(const Schedule& schedule, const std::function<int64_t(const Action&)>& ticks) {
  return TimelineBuilder(schedule, ticks).play();
}

int64_t nominal_ticks(const Action& action) { return action.pass == Pass::backward ? 2 : 1; }

int64_t makespan(const std::vector<std::vector<Span>>& spans) {
  int64_t last = 0;
  for (const std::vector<Span>& own : spans) {
    if (!own.empty()) last = std::max(last, own.back().finish);
  }
  return last;
}

}  // namespace tessera
