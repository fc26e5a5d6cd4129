#pragma once

#include <deque>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "../cost/graph_prices.hpp"
#include "../cost/layout.hpp"
#include "parallel_configs.hpp"

namespace tessera::planner {

// Makes layouts, and keeps what they share. It serves any number of ranks.
class Catalogue {
 public:
  Catalogue(const PlanRequest& its_request, const Cluster& its_rates, std::optional<int64_t> library_bytes);
  Catalogue(const Catalogue&) = delete;
  Catalogue& operator=(const Catalogue&) = delete;

  const PlanRequest& request;
  const Cluster rates;
  const GraphOutline outline;
  const int64_t most_effort;
  int64_t effort = 0;

  // The ranks of a node, in a job with more ranks than the request's.
  int node_ranks() const;
  Budget budget(const Plan& config, Sharder sharder, Fill fill) const;
  std::vector<PlacementOptions> placements(const Budget& budget) const;
  // From the largest down. Microbatches are as equal as they can be, so that little is padding.
  std::vector<int64_t> microbatch_sizes(const Plan& config) const;

  // With Megatron's strategies, in the forms that the deck allows, or with its random ones.
  std::vector<PricedModel*> regular(const Plan& config, int64_t microbatch_size);
  // With the solver's, where those differ.
  std::vector<PricedModel*> solved(const Plan& config, int64_t microbatch_size);
  // With the fastest strategies and with those that keep least, where those differ.
  std::vector<PricedModel*> solved_for_memory(const Plan& config, int64_t microbatch_size);
  // With the tensor axis split as in a solution for another mesh or microbatch size. Null if that cannot be done.
  PricedModel* ported(const PricedModel& solution, const Plan& config, int64_t microbatch_size);
  // What the kernels of one sample take at best, on one device.
  double least_sample_seconds();

  // Its cuts balance time. With `for_memory`, a long step is judged by its first microbatches.
  ParallelLayout layout(const Plan& config, PricedModel& model, bool for_memory = false);
  // Lowers it, and counts the effort.
  PlannedModel lower(const Plan& plan, Sharder sharder, Entries entries);

 private:
  using MeshKey = std::pair<int, Mesh::Sizes>;  // With the pipeline ranks.
  using ScheduleKey = std::tuple<std::string, int, int, int>;

  const MeshLinks& links(const Mesh& mesh);
  Plan sized(const Plan& config, int64_t microbatch_size) const;
  PricedModel* add_model(const Graph& graph, Plan plan, std::vector<Strategy> strategies, Sharder sharder);
  CostGraph cost_graph(GraphPrices& prices, const Plan& plan);
  const std::vector<int>& cuts(const Plan& plan, PricedModel& model, const StageRanks& holders);
  int64_t chunk_bytes(const Plan& plan, const PricedModel& model);

  std::optional<int64_t> library_bytes_;
  std::shared_ptr<const Optimizer> optimizer_;
  std::map<int, std::vector<int>> nodes_;                       // By the number of ranks, in the order of the grid.
  mutable std::map<std::pair<int64_t, Fill>, Budget> budgets_;  // By what libraries take.
  std::map<MeshKey, MeshLinks> links_;
  std::deque<PricedModel> models_;
  std::map<std::pair<Mesh::Sizes, int64_t>, std::vector<PricedModel*>> regular_;  // By the microbatch's size too.
  std::map<std::tuple<const PricedModel*, bool, int64_t>, PricedModel*> ported_;  // The second is for a data axis.
  std::map<std::pair<const PricedModel*, MeshKey>, StatePrices> states_;
  std::map<ScheduleKey, StageRanks> holders_;
  std::map<ScheduleKey, ScheduleFacts> facts_;
  std::map<std::pair<const StageRanks*, std::vector<double>>, std::vector<int>> cuts_;
};

// The share of the budget that the estimate's fullest rank would take.
double fullness(const Budget& budget, const Estimate& estimate);

}  // namespace tessera::planner
