// Lowers and simulates the candidates in the order of their estimates, until none that is left can win.
#include <algorithm>
#include <utility>

#include "alternatives.hpp"
#include "candidates.hpp"
#include "tessera/core/error.hpp"

namespace tessera::planner {
namespace {

// How far estimates are trusted. They are good where all state is in place, and rougher where it moves.
struct SearchLimits {
  double slack;  // A candidate is tried if its estimate is at most this times the leader's.
  int trials, trials_per_config;
};
constexpr SearchLimits with_room = {1.10, 8, 2}, without_room = {1.35, 64, 64};
constexpr double least_gain_to_move = 1.015;  // For a smaller gain, state that fits stays in place.
constexpr double least_memory_ratio = 0.85;   // Real memory may be as little as this share of its estimate.
// In instructions lowered: a count, and not a time, so that the search always ends at the same plan.
constexpr int64_t most_effort = 1'200'000;

// The time to lower a step grows with its microbatches, so a few stand for all: enough to fill the pipeline, unless
// the schedule's memory grows with their number.
int few_microbatches(const Candidate& candidate) {
  ScheduleRequest brief = candidate.schedule_request();
  brief.microbatches = 2 * brief.ranks;
  const bool stands_for_all = estimate_schedule(brief).held == estimate_schedule(candidate.schedule_request()).held;
  return stands_for_all && candidate.microbatches > 3 * brief.microbatches ? brief.microbatches
                                                                           : candidate.microbatches;
}

PlannedModel lowered(const PlanRequest& request, const Plan& plan) {
  return compile(request, plan, graph_for(request, plan));
}

class Search {
 public:
  Search(const PlanRequest& request, std::vector<Plan> configs, const Cluster& rates, int64_t library_bytes)
      : request_(request),
        rates_(rates),
        budget_(request, library_bytes),
        source_(request, std::move(configs), rates, budget_) {}

  // The regular candidates get the trials that they would get alone, so the solver can only improve on them.
  std::optional<PlannedModel> run() {
    candidates_ = source_.regular();
    const size_t regular = candidates_.size();
    if (uses_solver(request_.settings.parallel))
      std::ranges::move(source_.solved(candidates_), std::back_inserter(candidates_));
    run_trials(std::span(candidates_).first(regular), most_effort);
    std::optional<Finalist> best = lower_leader();
    const size_t regular_trials = trials_.size();
    run_trials(std::span(candidates_).subspan(regular), most_effort / 3);
    if (leader() != nullptr && leader() >= trials_.data() + regular_trials) {
      std::optional<Finalist> solved = lower_leader();
      if (solved && (!best || solved->model.step_seconds < 0.995 * best->model.step_seconds)) best = std::move(solved);
    }
    if (!best) return std::nullopt;
    best->model.alternatives = list_alternatives(request_, budget_, best->trial, trials_, candidates_);
    return std::move(best->model);
  }

 private:
  struct Finalist {
    Trial trial;
    PlannedModel model;
  };
  struct Bytes {
    double device = 0, host = 0;
  };

  Trial* leader() {
    const auto best =
        std::ranges::min_element(trials_, {}, [](const Trial& trial) { return trial.seconds.value_or(1e300); });
    return best != trials_.end() && best->seconds ? &*best : nullptr;
  }

  // Estimates on one mesh share their errors. A penalty for each earlier candidate on the same mesh or config spreads
  // the trials over the others.
  std::vector<const Candidate*> promising_first(std::span<const Candidate> candidates) const {
    std::vector<std::pair<double, const Candidate*>> ranked;
    for (const Candidate& candidate : candidates) {
      const Estimate& estimate = candidate.estimate;
      if (budget_.fullness(estimate.device_bytes, estimate.host_bytes) * least_memory_ratio <= 1)
        ranked.emplace_back(estimate.seconds() * (candidate.placement_index == 0 ? 1 : least_gain_to_move), &candidate);
    }
    std::ranges::sort(ranked);
    std::map<std::pair<int, int>, int> on_mesh;
    std::map<const Plan*, int> on_config;
    for (auto& [seconds, candidate] : ranked) {
      const Plan* config = candidate->config;
      seconds *= 1 + 0.01 * on_mesh[{config->mesh.data(), config->mesh.tensor()}]++ + 0.01 * on_config[config]++;
    }
    std::ranges::sort(ranked);
    std::vector<const Candidate*> order(ranked.size());
    std::ranges::transform(ranked, order.begin(), &std::pair<double, const Candidate*>::second);
    return order;
  }

  bool may_overtake(const Candidate& candidate, const Trial& leading, int fitted, int on_config) const {
    const Candidate& leader = *leading.candidate;
    const bool has_room =
        leader.placement_index == 0 && (leader.estimate.recomputation == 0 || leader.recompute == Recompute::full);
    const SearchLimits& limits = has_room ? with_room : without_room;
    if (fitted >= limits.trials || on_config >= limits.trials_per_config) return false;
    const double seconds = candidate.estimate.seconds(), to_beat = leader.estimate.seconds();
    if (has_room && candidate.placement_index != 0) return seconds < to_beat / least_gain_to_move;
    // Once much effort is spent, only a candidate whose estimate beats the leader is tried.
    if (effort_ > most_effort / 5) return seconds < 0.995 * std::max(to_beat, leading.seconds.value_or(0));
    return seconds <= limits.slack * to_beat;
  }

  void run_trials(std::span<const Candidate> candidates, int64_t more_effort) {
    const int64_t limit = effort_ + more_effort;
    std::map<const Plan*, int> on_config;
    int fitted = 0;
    for (const Candidate* candidate : promising_first(candidates)) {
      const Trial* best = leader();
      if (effort_ > (best != nullptr ? limit : limit + 3 * more_effort)) return;
      if (best != nullptr && !may_overtake(*candidate, *best, fitted, on_config[candidate->config])) continue;
      if (!may_fit(*candidate) || !run_trial(*candidate)) continue;
      ++fitted;
      ++on_config[candidate->config];
    }
  }

  Bytes least_bytes(const Candidate& candidate) const {
    Candidate squeezed = candidate;
    squeezed.placement.device_bytes = 0;
    return {estimate_step(squeezed, rates_, request_.training).estimate.device_bytes, candidate.estimate.host_bytes};
  }

  static auto kind_of(const Candidate& candidate) {
    return std::tuple(candidate.config->mesh.data(), candidate.config->mesh.tensor(), candidate.placement_index);
  }

  // Assumes that the estimate is too high, until a candidate with this mesh and placement has failed to fit.
  bool may_fit(const Candidate& candidate) const {
    const auto known = memory_ratios_.find(kind_of(candidate));
    const Bytes scale = known != memory_ratios_.end() ? known->second : Bytes{least_memory_ratio, least_memory_ratio};
    const Bytes least = least_bytes(candidate);
    return budget_.fullness(scale.device * least.device, scale.host * least.host) <= 1;
  }

  PlannedModel lower_with(const Plan& plan) {
    PlannedModel model = lowered(request_, plan);
    effort_ += 16 * std::ssize(model.compiled.graph.nodes) + 4 * int64_t{plan.mesh.ranks()};
    for (const Program& program : model.step().programs) effort_ += std::ssize(program.instructions);
    return model;
  }

  // Lowers the candidate, with more or fewer blocks recomputed if its real memory differs from the estimate.
  std::optional<PlannedModel> fit(Trial& trial, int microbatches) {
    const Candidate& candidate = *trial.candidate;
    std::optional<PlannedModel> fitting;
    std::vector<double> corrections = trial.corrections;
    std::set<std::set<int>> tried;
    for (int attempt = 0; attempt < 4; ++attempt) {
      const DetailedEstimate expected = estimate_step(candidate, rates_, request_.training, corrections);
      if (!tried.insert(expected.recomputed).second) break;
      PlannedModel model = lower_with(with_microbatches(source_.plan_of(candidate, expected.recomputed), microbatches));
      const CompiledModel& real = model.compiled;
      const bool fits = budget_.allows(real);
      if (fits) trial.corrections = corrections;
      corrections.resize(real.states.size());
      for (size_t rank = 0; rank < corrections.size(); ++rank) {
        const auto bytes = static_cast<double>(real.states[rank].device_bytes);
        const double excess = bytes - static_cast<double>(budget_.device_bytes());
        corrections[rank] =
            std::max(bytes - expected.device_bytes[rank], excess > 0 ? corrections[rank] + excess : -1e300);
      }
      if (!fits && fitting) break;
      trial.device_bytes = real.device_bytes;
      last_host_bytes_ = real.host_bytes;
      if (!fits) continue;
      fitting = std::move(model);
      if (attempt > 0 || candidate.placement.policy == "auto") break;
    }
    return fitting;
  }

  bool run_trial(const Candidate& candidate) {
    Trial& trial = trials_.emplace_back(&candidate);
    const int few = few_microbatches(candidate);
    std::optional<PlannedModel> model = fit(trial, few);
    if (!model) {
      const Bytes least = least_bytes(candidate);
      const auto ratio = [](int64_t real, double expected) { return static_cast<double>(real) / expected; };
      const bool device_fits = trial.device_bytes <= budget_.device_bytes();
      memory_ratios_[kind_of(candidate)] = {device_fits ? least_memory_ratio : ratio(trial.device_bytes, least.device),
                                            device_fits ? ratio(last_host_bytes_, least.host) : least_memory_ratio};
      return false;
    }
    trial.seconds = predict(request_, rates_, *model);
    if (few < candidate.microbatches) {
      // Extrapolates to the whole step from two short ones.
      PlannedModel doubled = lower_with(with_microbatches(model->plan, 2 * int64_t{few}));
      const double longer = predict(request_, rates_, doubled);
      trial.seconds = model->step_seconds + (longer - model->step_seconds) * (candidate.microbatches - few) / few;
    } else if (leader() == &trial) {
      whole_ = {trial, std::move(*model)};
    }
    return true;
  }

  // The leader with all its microbatches, or the next if it then no longer fits.
  std::optional<Finalist> lower_leader() {
    for (Trial* best = leader(); best != nullptr; best = leader()) {
      const Candidate& candidate = *best->candidate;
      const bool kept = whole_ && whole_->trial.candidate == &candidate;
      std::optional<PlannedModel> model = kept ? std::move(whole_->model) : fit(*best, candidate.microbatches);
      if (kept) whole_.reset();
      if (!model) {
        best->seconds.reset();
        continue;
      }
      if (!kept) predict(request_, rates_, *model);
      best->seconds = model->step_seconds;
      model->sharding = sharding_of(request_, candidate);
      return Finalist{*best, std::move(*model)};
    }
    return std::nullopt;
  }

  const PlanRequest& request_;
  Cluster rates_;
  Budget budget_;
  Candidates source_;
  std::vector<Candidate> candidates_;
  std::vector<Trial> trials_;
  std::optional<Finalist> whole_;  // The last leader that was lowered with all its microbatches.
  std::map<std::tuple<int, int, int>, Bytes>
      memory_ratios_;  // Real over estimated bytes, by kind_of, at its last failure.
  int64_t last_host_bytes_ = 0, effort_ = 0;
};

}  // namespace

PlannedModel least_memory_plan(const PlanRequest& request, std::vector<Plan> configs, const Budget& budget) {
  Candidates source(request, std::move(configs), base_plan(request).cluster, budget);
  const Candidate best = source.least_memory();
  const Plan plan = source.plan_of(best, {});
  // A long step is judged by its first microbatches, so that a refusal comes quickly.
  const int few =
      plan.microbatches * request.architecture.layers > 1 << 14 ? few_microbatches(best) : plan.microbatches;
  PlannedModel model = lowered(request, with_microbatches(plan, few));
  if (few < plan.microbatches && budget.allows(model.compiled)) model = lowered(request, plan);
  model.sharding = sharding_of(request, best);
  return model;
}

bool fits_at_all(const PlanRequest& request, std::vector<Plan> configs, const Budget& budget) {
  Candidates source(request, std::move(configs), base_plan(request).cluster, budget);
  const Candidate best = source.least_memory();
  if (least_memory_ratio * budget.fullness(best.estimate.device_bytes, best.estimate.host_bytes) > 1) return false;
  return budget.allows(lowered(request, with_microbatches(source.plan_of(best, {}), few_microbatches(best))).compiled);
}

PlannedModel search_plans(const PlanRequest& request, std::vector<Plan> configs, const Cluster& rates,
                          int64_t library_bytes) {
  std::optional<PlannedModel> model = Search(request, configs, rates, library_bytes).run();
  if (!model) {
    const Budget budget(request, library_bytes);
    model = least_memory_plan(request, std::move(configs), budget);
    if (!budget.allows(model->compiled))
      refuse("{}\n{}", budget.objection(*model), advise_on_ranks(request, library_bytes));
    predict(request, rates, *model);
  }
  model->library_bytes = library_bytes;
  return std::move(*model);
}

}  // namespace tessera::planner
