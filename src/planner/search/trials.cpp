#include "trials.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "../file/plan_file.hpp"
#include "../tuning.hpp"

namespace tessera::planner {
namespace {

double mean_fullness(const Budget& budget, const Candidate& candidate) {
  double sum = 0;
  for (const Estimate::Rank& rank : candidate.estimate.ranks)
    sum += budget.fullness(rank.device_bytes, rank.host_bytes);
  return sum / static_cast<double>(candidate.estimate.ranks.size());
}

}  // namespace

Merit Trials::merit(double seconds, const Plan& config, int64_t size, Sharder sharder) const {
  const Mesh& mesh = config.mesh;
  const int virtual_stages = config.virtual_stages.value_or(1);
  const bool staged = mesh.pipeline * virtual_stages > 1;
  return {seconds,
          {.axes = std::popcount(mesh.wide_axes()) + (mesh.expert() > 1 && mesh.axis_count() == 2 ? 1 : 0) +
                   (mesh.pipeline > 1 ? 1 : 0),
           .schedule = staged ? 1 + plainness_of(config.schedule_request()) : 0,
           .virtual_stages = virtual_stages,
           .splits_layers = mesh.tensor() > 1,
           .oversized = size > catalogue_.outline.useful_samples},
          sharder == Sharder::solver ? tuning::handicap_of_solver : 1,
          mesh.sizes()};
}

Merit Trials::merit(double seconds, const ParallelLayout& layout, bool offloads, bool moves) const {
  Merit own = merit(seconds, layout.plan(), layout.plan().microbatch_size, layout.model().sharder);
  own.simplicity.offloads = offloads;
  own.handicap *= moves ? tuning::handicap_of_moving_state : 1;
  return own;
}

Budget Trials::budget_of(const ParallelLayout& layout) const {
  return catalogue_.budget(layout.plan(), layout.model().sharder, fill_);
}

void Trials::add_layout(const std::shared_ptr<ParallelLayout>& layout) {
  if (layout->plan().mesh.pipeline > 1) families_[family_of(*layout)].push_back(layout);
  const auto [load, seconds] = layout->least_load();
  // Other cuts may shorten the ramps and the messages, but these have the least load.
  if (may_cut(*layout, false) && seconds > load * tuning::simplicity_margin) {
    const Merit bound = merit(load, *layout);
    const auto cut = [this, layout] {
      if (has_room(*layout)) cut_again(layout, {catalogue_.placements(budget_of(*layout)).front()}, {});
    };
    agenda_.add(Agenda::cutting, bound, seconds * pinned_delay_, [=, this, seconds = seconds] {
      const double expected = std::midpoint(seconds, layout->least_seconds());
      agenda_.add(Agenda::cutting, bound, expected * pinned_delay_ * tuning::delay_of_cutting, cut);
    });
  }
  agenda_.add(Agenda::listing, merit(seconds, *layout), seconds * delay_for_memory(*layout), [this, layout] {
    const double closer = layout->least_seconds();
    agenda_.add(Agenda::listing, merit(closer, *layout), closer * delay_for_memory(*layout),
                [this, layout] { open_layout(layout); });
  });
}

void Trials::measure_pinned_recomputation(PricedModel& model) {
  const Recompute pinned = request_.settings.memory.recompute;
  if (!request_.training || (pinned != Recompute::full && pinned != Recompute::selective)) return;
  const auto seconds = [&](std::optional<Recomputation> kind) {
    double sum = 0;
    for (int section = 0; section < model.sections(); ++section) {
      for (const PassPrice& pass : model.price(section, kind, lowering::Backward::whole, false).passes)
        sum += pass.seconds;
    }
    return sum;
  };
  const auto forward = [&] {
    double sum = 0;
    for (int section = 0; section < model.sections(); ++section)
      sum += model.price(section, {}, lowering::Backward::whole, false).passes[0].seconds;
    return sum;
  };
  // A network's layer that is priced alone has nothing to compute again, although a run of layers has.
  const double plain = seconds({});
  pinned_delay_ = pinned == Recompute::full && model.is_layered()
                      ? 1 + forward() / plain
                      : seconds(pinned == Recompute::full ? Recomputation::whole : Recomputation::selective) / plain;
}

double Trials::delay_for_memory(const ParallelLayout& layout) const {
  const Plan& plan = layout.plan();
  const double kept = layout.kept_bytes() * std::min(1.0, static_cast<double>(plan.microbatches) / plan.mesh.pipeline);
  const auto limit = static_cast<double>(budget_of(layout).device_bytes());
  return std::max(pinned_delay_, 1 + tuning::delay_of_recomputation * (1 - limit / std::max(kept, 1.0)));
}

bool Trials::has_room(ParallelLayout& layout) {
  const Budget budget = budget_of(layout);
  const std::vector<PlacementOptions> placements = catalogue_.placements(budget);
  return placements.size() > 1 &&
         fullness(budget, layout.estimate_memory(placements.front(), layout.least_amounts())) <= 1;
}

// Moving state and recomputing only add work, so they wait until all in place has failed to fit.
void Trials::open_layout(const std::shared_ptr<ParallelLayout>& layout) {
  listed_meshes_.insert(layout->plan().mesh.sizes());
  if (!has_room(*layout)) return add_recipes(layout);
  const Recipe in_place{catalogue_.placements(budget_of(*layout)).front()};
  add_candidate({layout, in_place, layout->least_amounts()}, [this, layout] { add_recipes(layout); });
}

void Trials::add_recipes(const std::shared_ptr<ParallelLayout>& layout) {
  const Budget budget = budget_of(*layout);
  const Candidate *best = nullptr, *best_too_full = nullptr;
  for (const PlacementOptions& placement : catalogue_.placements(budget)) {
    const auto goals = layout->goals(placement);
    for (int turn = 0; turn < goals + 3; ++turn) {
      const Recipe recipe{placement, turn < goals ? turn : goals - turn - 1};
      const Candidate* added = add_candidate({layout, recipe, recipe.amounts(*layout, budget)});
      if (added == nullptr || (!added->fits && (recipe.goal < 0 || mean_fullness(budget, *added) > 1))) continue;
      const Candidate*& rival = added->fits ? best : best_too_full;
      if (rival == nullptr || added->estimate.seconds() < rival->estimate.seconds()) rival = added;
    }
  }
  if (best != nullptr) add_recut(*best, {});
  if (best_too_full != nullptr && (best == nullptr || best_too_full->estimate.seconds() < best->estimate.seconds()))
    add_recut(*best_too_full, {});
}

// Cuts that were moved are moved again only for what a trial has shown about their memory.
bool Trials::may_cut(const ParallelLayout& layout, bool knows_gaps) const {
  if (layout.plan().mesh.pipeline == 1 || !request_.settings.parallel.stage_layers.empty()) return false;
  const auto moved = times_cut_.find(&layout);
  return moved == times_cut_.end() || (knows_gaps && moved->second < tuning::most_times_cut);
}

void Trials::add_recut(const Candidate& candidate, const std::vector<double>& gaps) {
  if (!may_cut(*candidate.layout, !gaps.empty()) ||
      !cut_for_.emplace(candidate.layout.get(), candidate.fits, candidate.estimate.moves, gaps.empty()).second)
    return;
  const std::vector<Estimate::Rank>& ranks = candidate.estimate.ranks;
  double mean = 0;
  for (const Estimate::Rank& rank : ranks) mean += rank.seconds / static_cast<double>(ranks.size());
  const double seconds = candidate.estimate.seconds(), load = candidate.layout->least_load().first;
  const double balanced =
      std::max(load, seconds - (std::ranges::max(ranks, {}, &Estimate::Rank::seconds).seconds - mean));
  agenda_.add(Agenda::cutting, merit(load, *candidate.layout),
              std::midpoint(seconds, balanced) * tuning::delay_of_cutting,
              [this, &candidate, gaps] { cut_again(candidate.layout, candidate.recipe, gaps); });
}

void Trials::cut_again(const std::shared_ptr<ParallelLayout>& layout, const Recipe& recipe,
                       const std::vector<double>& gaps) {
  const Budget budget = budget_of(*layout);
  std::optional<ParallelLayout> moved = recut(*layout, recipe, budget, gaps, false, catalogue_.effort);
  if (!moved) return;
  const auto other = std::make_shared<ParallelLayout>(std::move(*moved));
  const auto before = times_cut_.find(layout.get());
  times_cut_[other.get()] = 1 + (before == times_cut_.end() ? 0 : before->second);
  add_candidate({other, recipe, recipe.amounts(*other, budget, gaps)}, [this, other] { add_recipes(other); });
}

bool Trials::try_without_offload() {
  if (!agenda_.choice() || !agenda_.merit(*agenda_.choice()).simplicity.offloads) return false;
  const Candidate& leader = *entered_[*agenda_.choice()];
  Candidate* best = nullptr;
  for (Candidate& own : candidates_) {
    const bool untried = own.layout == leader.layout && own.fits && !own.device_bytes;
    if (!untried || own.estimate.offloads || own.estimate.seconds() > *leader.seconds * tuning::simplicity_margin)
      continue;
    if (best == nullptr || expected_seconds(own) < expected_seconds(*best)) best = &own;
  }
  if (best != nullptr) run_trial(*best);
  return best != nullptr;
}

bool Trials::add_nearby_cuts() {
  if (!agenda_.choice() || !request_.settings.parallel.stage_layers.empty()) return false;
  const size_t known = nearby_.size();
  std::vector<Candidate*> leaders = entered_;
  std::ranges::stable_sort(leaders, {}, [](const Candidate* own) { return *own->seconds; });
  std::set<std::pair<Family, std::string>> kinds;
  std::erase_if(leaders, [&](const Candidate* own) {
    return *own->seconds > tuning::worth_nearby_cuts * agenda_.merit(*agenda_.choice()).seconds ||
           !kinds.emplace(family_of(*own->layout), own->layout->plan().schedule).second;
  });
  leaders.push_back(entered_[*agenda_.choice()]);
  for (const Candidate* leader : leaders) {
    const Plan& plan = leader->layout->plan();
    if (plan.mesh.pipeline == 1) continue;
    nearby_.emplace(family_of(*leader->layout), plan.schedule, plan.stage_starts);
    for (std::vector<int>& starts : nearby_cuts(*leader)) try_cuts(*leader, *leader->layout, std::move(starts));
    // What suits one schedule may suit another.
    for (const auto& sibling : families_[family_of(*leader->layout)]) try_cuts(*leader, *sibling, plan.stage_starts);
  }
  return nearby_.size() > known;
}

// They need only beat `like`, since the way to the best cuts may lead through some that cannot win.
void Trials::try_cuts(const Candidate& like, ParallelLayout& layout, std::vector<int> starts) {
  const Merit bound = merit(layout.least_load().first, layout);
  if (!agenda_.may_matter(bound) || !nearby_.emplace(family_of(layout), layout.plan().schedule, starts).second) return;
  const auto other = std::make_shared<ParallelLayout>(layout.with_cuts(std::move(starts)));
  times_cut_[other.get()] = tuning::most_times_cut;
  Candidate* near = add_candidate({other, like.recipe, like.recipe.amounts(*other, budget_of(*other))});
  if (near == nullptr || !near->fits || near->estimate.seconds() >= *like.seconds) return;
  agenda_.add(Agenda::trial, bound, expected_seconds(*near), [this, near] {
    if (!near->device_bytes) run_trial(*near);
  });
}

Trials::Family Trials::family_of(const ParallelLayout& layout) {
  return {&layout.model(), layout.plan().mesh.pipeline, layout.plan().stage_starts.size()};
}

Candidate* Trials::add_candidate(Candidate fresh, const std::function<void()>& if_too_large) {
  const PlacementOptions& own = fresh.recipe.placement;
  std::vector<const Candidate*>& known = known_[{fresh.layout.get(), fresh.amounts}];
  // Placements under which nothing ever leaves the device give one program.
  const auto stays = [](const Estimate& estimate) { return !estimate.moves && !estimate.may_evict; };
  const bool all_stays = !known.empty() && stays(fresh.layout->estimate_memory(own, fresh.amounts));
  if (std::ranges::any_of(known, [&](const Candidate* other) {
        const bool alike = all_stays && other->fits && stays(other->estimate);
        return (alike || other->recipe.placement == own) && other->small_chunks == fresh.small_chunks;
      }))
    return nullptr;
  Candidate& candidate = candidates_.emplace_back(std::move(fresh));
  known.push_back(&candidate);
  assess(candidate, false, if_too_large);
  return &candidate;
}

void Trials::assess(Candidate& candidate, bool exact, const std::function<void()>& if_too_large) {
  ParallelLayout& layout = *candidate.layout;
  const Estimate& estimate = candidate.estimate = layout.estimate(candidate.recipe.placement, candidate.amounts, exact);
  const double full = fullness(budget_of(layout), estimate), seconds = estimate.seconds();
  candidate.fits = full <= 1;
  const Merit bound = merit(seconds, layout, estimate.offloads, estimate.moves);
  if (estimate.guess) {
    const Estimate least = layout.estimate_any_amount(candidate.recipe.placement);
    if (fullness(budget_of(layout), least) > 1) return if_too_large ? if_too_large() : void();
    agenda_.add(Agenda::listing, merit(least.seconds(), layout, least.offloads, least.moves),
                seconds * std::pow(std::max(full, 1.0), tuning::delay_of_overflow),
                [=, this, &candidate] { assess(candidate, true, if_too_large); });
  } else if (!candidate.fits) {
    if (if_too_large) if_too_large();
  } else if (!exact && layout.model().is_layered() && layout.plan().stage_starts.size() > 1) {
    agenda_.add(Agenda::listing, bound, seconds, [=, this, &candidate] { assess(candidate, true, if_too_large); });
  } else {
    add_trial(candidate, bound, if_too_large);
  }
}

void Trials::add_trial(Candidate& candidate, const Merit& bound, const std::function<void()>& if_too_large) {
  const double assumed = shortfalls_.of(candidate);
  const double cost =
      tuning::effort_of_item * candidate.layout->items_written() / static_cast<double>(catalogue_.most_effort);
  const double expected = expected_seconds(candidate) * (1 + tuning::delay_of_effort * cost * cost);
  agenda_.add(Agenda::trial, bound, expected * assumed, [=, this, &candidate] {
    if (candidate.device_bytes) return;
    if (shortfalls_.of(candidate) > assumed) return add_trial(candidate, bound, if_too_large);
    // The winner is lowered again, and then verified.
    const double left = 1 - static_cast<double>(catalogue_.effort) / static_cast<double>(catalogue_.most_effort);
    if (agenda_.choice() && cost > std::min(tuning::share_of_one_trial, left)) return void(complete_ = false);
    if (!run_trial(candidate) && if_too_large) if_too_large();
  });
}

bool Trials::run_trial(Candidate& candidate) {
  ParallelLayout& layout = *candidate.layout;
  PlannedModel model = catalogue_.lower(candidate.plan(), layout.model().sharder, Entries::trial);
  const CompiledModel& real = model.compiled;
  const Budget budget = budget_of(layout);
  candidate.device_bytes = real.device_bytes;
  candidate.fits = budget.allows(real);
  if (!candidate.fits) {
    retry(candidate, real, budget);
    return false;
  }
  const double seconds = predict(request_, catalogue_.rates, model);
  candidate.seconds = seconds;
  shortfalls_.record(candidate);
  const StateShares shares = shares_of(real);
  agenda_.enter(
      merit(seconds, layout, real.offload_bytes > 0, shares.sharded_weights + shares.offloaded_optimizer > 0));
  entered_.push_back(&candidate);
  if (seconds <= tuning::worth_cutting_again * agenda_.merit(*agenda_.choice()).seconds) add_recut(candidate, {});
  // Transfers that had no room to overlap may get it from more recomputation.
  double& fastest = fastest_of_.try_emplace(&layout, INFINITY).first->second;
  const bool gains = seconds * tuning::least_gain < std::exchange(fastest, std::min(fastest, seconds));
  if (gains && candidate.estimate.may_evict && seconds > candidate.estimate.seconds() * tuning::simplicity_margin) {
    const std::vector<double> room(real.states.size(),
                                   static_cast<double>(budget.device_bytes()) * tuning::further_room);
    add_candidate({candidate.layout, candidate.recipe, layout.amounts_saving(candidate.amounts, room)});
  }
  return true;
}

// With as much more recomputation as it lacks room, or else with other cuts or the smallest chunks.
void Trials::retry(const Candidate& failed, const CompiledModel& real, const Budget& budget) {
  std::vector<double> excess, gaps;
  for (size_t rank = 0; rank < real.states.size(); ++rank) {
    excess.push_back(budget.excess(real.states[rank]));
    gaps.push_back(static_cast<double>(real.states[rank].device_bytes) - failed.estimate.ranks[rank].device_bytes);
  }
  // The ranks that were not lowered are expected to miss their estimates like the last that was.
  const double room = failed.estimate.ranks[excess.size() - 1].room + excess.back();
  for (size_t rank = excess.size(); rank < failed.estimate.ranks.size(); ++rank) {
    excess.push_back(std::max(room - failed.estimate.ranks[rank].room, 0.0));
    gaps.push_back(gaps.back());
  }
  Candidate next{failed.layout, failed.recipe, failed.layout->amounts_saving(failed.amounts, excess)};
  if (next.amounts == failed.amounts) add_recut(failed, gaps);
  const bool may_shrink = failed.estimate.moves && !request_.settings.memory.chunk_size;
  next.small_chunks = failed.small_chunks || (next.amounts == failed.amounts && may_shrink);
  add_candidate(std::move(next));
}

}  // namespace tessera::planner
