#pragma once

#include <deque>
#include <functional>
#include <map>
#include <set>

#include "expectation.hpp"

namespace tessera::planner {

// The lower half of the search. It takes a layout to its candidates, and those to simulated plans, each as work on the
// agenda.
class Trials {
 public:
  Trials(Catalogue& catalogue, Agenda& agenda, Fill fill)
      : catalogue_(catalogue), request_(catalogue.request), agenda_(agenda), fill_(fill) {}

  void add_layout(const std::shared_ptr<ParallelLayout>& layout);
  // For a search that ended at its limit with a plan that offloads: tries the most promising one like it that does not.
  // False if there is none.
  bool try_without_offload();
  // Estimates cannot tell close cuts apart, so this adds the neighbours of the leaders' cuts. False if none is new.
  bool add_nearby_cuts();

  Merit merit(double seconds, const Plan& config, int64_t size, Sharder sharder) const;
  Budget budget_of(const ParallelLayout& layout) const;
  // Whether all its state may stay in place, although the deck would let it move.
  bool has_room(ParallelLayout& layout);
  // Bounds leave out the recomputation that a deck pins. This is the factor by which it is expected to slow a step.
  double pinned_delay() const { return pinned_delay_; }
  void measure_pinned_recomputation(PricedModel& model);
  // By that, or by the share of its activations that a full pipeline could not keep.
  double delay_for_memory(const ParallelLayout& layout) const;

  const std::deque<Candidate>& candidates() const { return candidates_; }
  // By their numbers in the agenda.
  const std::vector<Candidate*>& simulated() const { return entered_; }
  size_t listed_meshes() const { return listed_meshes_.size(); }
  // False once a trial has been passed over for its cost.
  bool complete() const { return complete_; }

 private:
  // Layouts that could take one another's cuts: their model, pipeline ranks and stages.
  using Family = std::tuple<const PricedModel*, int, size_t>;

  static Family family_of(const ParallelLayout& layout);
  Merit merit(double seconds, const ParallelLayout& layout, bool offloads = false, bool moves = false) const;
  void open_layout(const std::shared_ptr<ParallelLayout>& layout);
  void add_recipes(const std::shared_ptr<ParallelLayout>& layout);
  bool may_cut(const ParallelLayout& layout, bool knows_gaps) const;
  void add_recut(const Candidate& candidate, const std::vector<double>& gaps);
  void cut_again(const std::shared_ptr<ParallelLayout>& layout, const Recipe& recipe, const std::vector<double>& gaps);
  void try_cuts(const Candidate& like, ParallelLayout& layout, std::vector<int> starts);
  // Null if it is known already.
  Candidate* add_candidate(Candidate fresh, const std::function<void()>& if_too_large = {});
  void assess(Candidate& candidate, bool exact, const std::function<void()>& if_too_large);
  void add_trial(Candidate& candidate, const Merit& bound, const std::function<void()>& if_too_large);
  bool run_trial(Candidate& candidate);
  void retry(const Candidate& failed, const CompiledModel& real, const Budget& budget);

  Catalogue& catalogue_;
  const PlanRequest& request_;
  Agenda& agenda_;
  Fill fill_;
  std::deque<Candidate> candidates_;  // They keep alive the layouts that are keys below.
  std::vector<Candidate*> entered_;
  std::map<std::pair<const ParallelLayout*, Amounts>, std::vector<const Candidate*>> known_;
  std::map<const ParallelLayout*, int> times_cut_;
  std::set<std::tuple<const ParallelLayout*, bool, bool, bool>> cut_for_;
  std::map<const ParallelLayout*, double> fastest_of_;
  std::set<Mesh::Sizes> listed_meshes_;
  std::map<Family, std::vector<std::shared_ptr<ParallelLayout>>> families_;
  std::set<std::tuple<Family, std::string, std::vector<int>>> nearby_;  // With the schedule and the cuts.
  Shortfalls shortfalls_;
  double pinned_delay_ = 1;
  bool complete_ = true;
};

}  // namespace tessera::planner
