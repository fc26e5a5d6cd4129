#include "schedule_facts.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <tuple>

#include "tessera/pipeline/timeline.hpp"

namespace tessera::planner {

StageBytes::StageBytes(std::span<const SectionPrice> sections, bool exact) {
  double all_deferred = 0;
  for (const SectionPrice& section : sections) all_deferred += section.deferred;
  for (const SectionPrice& section : sections) {
    const std::array<double, pass_count> beside = {kept, kept + all_deferred - deferred - section.deferred, deferred};
    for (int pass = 0; pass < pass_count; ++pass) {
      const PassPrice& own = section.passes.at(pass);
      peaks.at(pass) = std::max(peaks.at(pass), beside.at(pass) + (exact ? own.peak : own.own_peak));
      peaks_with_state.at(pass) =
          std::max({peaks_with_state.at(pass), peaks.at(pass), beside.at(pass) + own.peak_with_state});
    }
    kept += section.kept;
    deferred += section.deferred;
  }
}

ScheduleFacts::ScheduleFacts(ScheduleRequest request, bool training) {
  const int microbatches = request.microbatches;
  std::vector<Shortening> ways = shortenings(request);
  ways.push_back({microbatches});
  Schedule schedule;
  std::vector<std::vector<Span>> times;
  std::optional<Span> loop;
  for (auto way = ways.begin(); way != ways.end() && !loop; ++way) {
    request.microbatches = written_ = way->microbatches;
    schedule = training ? make_schedule(request) : forward_only(make_schedule(request));
    times = timeline(schedule, nominal_ticks);
    turns_ = way->turns;
    if (turns_ > 1) loop = find_steady_span(schedule, times, way->period);
  }

  std::vector<std::tuple<int64_t, int, int>> order;
  for (int rank = 0; rank < request.ranks; ++rank) {
    for (int index = 0; index < std::ssize(times[rank]); ++index)
      order.emplace_back(times[rank][index].finish, rank, index);
    find_moments(schedule.actions[rank], microbatches, period_of(request));
  }
  std::ranges::sort(order);
  std::vector<int> numbers(static_cast<size_t>(pass_count) * schedule.stages * schedule.microbatches, -1);
  std::vector<int> latest(request.ranks, -1);
  std::map<std::tuple<int, int, int>, int> latest_like;
  loops_.assign(request.ranks, {-1, -1});
  for (const auto& [finish, rank, index] : order) {
    const Action& action = schedule.actions[rank][index];
    const int pass = number_of(action.pass), stage = action.stage, own = static_cast<int>(actions_.size());
    const auto number = [&](int its_pass, int its_stage) -> int& {
      return numbers[(static_cast<size_t>(its_pass) * schedule.stages + its_stage) * schedule.microbatches +
                     action.microbatch];
    };
    number(pass, stage) = own;
    const int neighbour = pass == 0 ? stage - 1 : stage + 1;
    const bool receives = pass < 2 && neighbour >= 0 && neighbour < schedule.stages;
    const auto [like, first] = latest_like.try_emplace({rank, pass, stage}, own);
    if (!first) actions_[std::exchange(like->second, own)].last = false;
    const bool ends_gradient = action.pass == Pass::backward || action.pass == Pass::weight_gradient;
    actions_.push_back(
        {stage, pass, std::exchange(latest[rank], own), receives ? number(pass, neighbour) : -1, first, ends_gradient});
    if (loop && finish > loop->start && loops_[rank].first < 0) loops_[rank].first = own;
    if (loop && finish > loop->finish && loops_[rank].second < 0) loops_[rank].second = own;
  }
  // A turn must lead from an action to its like.
  for (auto& [first, after] : loops_) {
    if (loop && (actions_[first].stage != actions_[after].stage || actions_[first].pass != actions_[after].pass))
      first = -1;
  }
}

void ScheduleFacts::find_moments(const std::vector<Action>& actions, int microbatches, int period) {
  std::set<int> stages;
  // By stage: the actions that open its gradient and close it.
  std::map<int, std::pair<const Action*, const Action*>> gradients;
  for (const Action& action : actions) {
    stages.insert(action.stage);
    if (action.pass == Pass::backward || action.pass == Pass::weight_gradient)
      gradients.try_emplace(action.stage, &action, &action).first->second.second = &action;
  }
  const bool trains = actions.back().pass != Pass::forward;
  std::set<Moment> all;
  Moment now{.held = std::vector<int>(2 * stages.size())};
  int in_flight = 0;
  for (const Action& action : actions) {
    now.stage = static_cast<int>(std::distance(stages.begin(), stages.find(action.stage)));
    now.pass = number_of(action.pass);
    now.with_gradients = trains && std::ranges::all_of(gradients, [&](const auto& open) {
                           return open.second.first < &action && &action < open.second.second;
                         });
    int &kept = now.held[2 * static_cast<size_t>(now.stage)],
        &deferred = now.held[2 * static_cast<size_t>(now.stage) + 1];
    if (now.pass > 0) --(now.pass == 1 ? kept : deferred);
    all.insert(now);
    if (action.pass == Pass::forward && trains) ++kept;
    if (action.pass == Pass::input_gradient) ++deferred;
    in_flight = std::max(in_flight, kept + deferred);
  }
  // Larger ones come later, so each is compared only with those that remain.
  std::vector<Moment>& largest = moments_.emplace_back();
  for (auto moment = all.rbegin(); moment != all.rend(); ++moment) {
    const auto covers = [&](const Moment& other) {
      return other.stage == moment->stage && other.pass == moment->pass &&
             other.with_gradients >= moment->with_gradients &&
             std::ranges::equal(other.held, moment->held, std::greater_equal());
    };
    if (std::ranges::none_of(largest, covers)) largest.push_back(*moment);
  }
  cycles_.push_back(std::max((microbatches - std::max(in_flight, 1)) / period - (period > 1 ? 1 : 0), 0));
}

int ScheduleFacts::most_held(int rank, int stage) const {
  int most = 0;
  for (const Moment& moment : moments_[rank])
    most = std::max(most, moment.held[2 * static_cast<size_t>(stage)] + (moment.stage == stage ? 1 : 0));
  return most;
}

ActivationPeak ScheduleFacts::peak(int rank, std::span<const StageBytes> stages) const {
  ActivationPeak most;
  for (const Moment& moment : moments_[rank]) {
    double bytes = 0;
    for (size_t stage = 0; stage < stages.size(); ++stage)
      bytes += moment.held[2 * stage] * stages[stage].kept + moment.held[2 * stage + 1] * stages[stage].deferred;
    most.with_state = std::max(most.with_state, bytes + stages[moment.stage].peaks_with_state.at(moment.pass));
    bytes += stages[moment.stage].peaks.at(moment.pass);
    most.ever = std::max(most.ever, bytes);
    if (moment.with_gradients) most.with_gradients = std::max(most.with_gradients, bytes);
  }
  return most;
}

double ScheduleFacts::critical_path(std::span<const StageTimes> stages, int busiest) const {
  const auto [first, after] = loops_[busiest];
  // From the step's start, and from the start of the busiest rank's first action in the loop.
  std::vector<std::array<double, 2>> finishes(actions_.size());
  std::array<double, 2> end{};
  double before_loop = 0, turn = 0;
  for (int index = 0; index < std::ssize(actions_); ++index) {
    const TimedAction& action = actions_[index];
    const StageTimes& stage = stages[action.stage];
    // Gradients are zeroed while a stage waits for its input.
    const double zeroing = action.first && action.pass == 1 ? stage.first_backward : 0;
    const double seconds = stage.seconds.at(action.pass) + zeroing;
    for (size_t origin = 0; origin < (first < 0 ? 1 : 2); ++origin) {
      double start = origin == 0 || index == first ? 0 : -INFINITY;
      if (action.previous >= 0) start = std::max(start, finishes[action.previous].at(origin));
      if (action.needs >= 0)
        start = std::max(start, finishes[action.needs].at(origin) + stage.arrival.at(action.pass) - zeroing);
      if (origin == 0 && index == first) before_loop = start;
      if (origin == 1 && index == after) turn = start;
      double& finish = finishes[index].at(origin) = start + seconds;
      if (origin == 0 && action.first && action.pass == 0) finish = std::max(finish, stage.first_forward);
      end.at(origin) = std::max({end.at(origin), finish, action.last ? start + stage.last_backward : 0});
    }
  }
  return first < 0 ? end[0] : before_loop + (turns_ - 1) * turn + end[1];
}

}  // namespace tessera::planner
