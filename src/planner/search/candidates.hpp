#pragma once

#include <map>
#include <memory>
#include <vector>

#include "../cost/estimate.hpp"
#include "../parts.hpp"

namespace tessera::planner {

// Lists the plans that the deck allows, with their estimates: every config, microbatch size and placement.
class Candidates {
 public:
  Candidates(const PlanRequest& request, std::vector<Plan> configs, const Cluster& rates, const Budget& budget);

  // With megatron's strategies.
  std::vector<Candidate> regular();
  // With the solver's, where those differ, on the meshes that have done best in `regular`.
  std::vector<Candidate> solved(const std::vector<Candidate>& regular);
  // The one that needs least memory, with every saving that the deck allows.
  Candidate least_memory();

  Plan plan_of(const Candidate& candidate, const std::set<int>& recomputed) const;

 private:
  using Models = std::vector<std::shared_ptr<const PricedModel>>;

  std::vector<int64_t> microbatch_sizes(const Plan& config) const;
  std::unique_ptr<GraphPrices> prices_for(const Plan& config, int64_t microbatch_size) const;
  const Models& regular_models(const Plan& config, int64_t microbatch_size);
  std::shared_ptr<const Cuts> cuts_for(const Plan& config, const PricedModel& model);
  Candidate make(const Plan& config, int64_t microbatch_size, std::shared_ptr<const PricedModel> model);
  void add_placements(Candidate candidate, std::vector<Candidate>& list) const;
  bool may_cut(const Candidate& candidate) const;
  void rebalance(Candidate& candidate, double goal) const;
  void add_rebalanced(std::vector<Candidate>& list) const;
  void add_solutions(const Candidate& best, std::vector<Candidate>& list);

  const PlanRequest& request_;
  const MemorySettings& memory_;
  std::vector<Plan> configs_;
  Cluster rates_;
  const Budget& budget_;
  PlacementOptions placement_;                               // The deck's.
  std::map<std::tuple<int, int, int64_t>, Models> regular_;  // By data, tensor and size.
  std::map<const Plan*, std::shared_ptr<const Cuts>> cuts_;
};

}  // namespace tessera::planner
