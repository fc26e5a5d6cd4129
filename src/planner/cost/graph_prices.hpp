#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "../solver/cost_graph.hpp"
#include "op_profile.hpp"
#include "tessera/lowering/plan.hpp"
#include "tessera/optim/optimizer.hpp"
#include "tessera/sharding/shard.hpp"

namespace tessera::planner {

struct PassSeconds {
  double forward = 0, backward = 0;

  double total() const { return forward + backward; }
  void add(const PassSeconds& other) {
    forward += other.forward;
    backward += other.backward;
  }
};

// The bytes of parameters on one rank. Ranks that replicate a parameter each keep a shard of it, and gather a copy.
struct StatePrice {
  double weight_shards = 0, weight_copies = 0;
  double gradient_shards = 0, gradient_copies = 0;
  double optimizer = 0;                           // Shards of master weights and optimizer slots.
  double gather_seconds = 0, reduce_seconds = 0;  // To do each once.

  double bytes() const { return weight_shards + weight_copies + gradient_shards + gradient_copies + optimizer; }
  void add(const StatePrice& other);
};

// For one microbatch on one rank.
struct SectionPrice {
  PassSeconds kernels, conversions;
  double saved = 0;      // Bytes kept for the backward pass.
  double received = 0;   // Bytes of its inputs from other sections: all that it keeps if it is recomputed.
  double transient = 0;  // The most bytes that one of its ops takes while it runs.
  StatePrice state;
  StatePrice tied;       // Parameters that it shares with an earlier section.
  int tied_section = 0;  // That section.
};

// Seconds and bytes for a graph's ops on one mesh. The same ops of identical blocks are priced once, as one kind.
class GraphPrices {
 public:
  // `optimizer` is null without training.
  GraphPrices(Graph graph, Mesh mesh, const Target& target, const Cluster& rates, const Optimizer* optimizer);
  GraphPrices(const GraphPrices&) = delete;
  GraphPrices& operator=(const GraphPrices&) = delete;

  const Graph& graph() const { return graph_; }
  std::vector<SectionPrice> sections(const std::vector<Strategy>& strategies);

  // A vertex for each kind of op, and an option for each of its strategies. Seconds are those of one microbatch, with
  // its share of the step's reductions. Bytes are all state in place, and the activations of `held` microbatches.
  CostGraph cost_graph(int microbatches, double held);
  std::vector<Strategy> strategies_for(const CostGraph::Choice& choice) const;

 private:
  struct OpPrice {
    PassSeconds kernels, conversions;
    std::vector<SavedTensor> saved;
    double transient = 0;
    StatePrice state;  // Of the parameters that it is the first to use.
  };
  // The node that writes a tensor, or is the first to use a parameter. Feeds and constants have none.
  struct Origin {
    int node = -1, operand = 0;
  };
  using Factors = std::array<char, most_axes>;

  void find_origins();
  void find_kinds();
  bool alike(int node, int other) const;
  bool is_linked(int node, int input) const;
  const OpPrice& op_price(int node, const Strategy& strategy);
  StatePrice state_price(TensorId parameter, const Sharding& sharding) const;
  // From where an earlier node leaves this input to where this node wants it, and its gradient's way back.
  PassSeconds edge_price(int node, int input, const Strategy& origin, const Strategy& strategy);
  double conversion_seconds(const TensorType& type, const Sharding& from, const Sharding& to);
  void add_edges(CostGraph& costs, const std::vector<std::vector<Strategy>>& options);

  Graph graph_;
  Mesh mesh_;
  Cluster rates_;
  std::map<TensorId, double> slots_;  // By parameter: how many the optimizer keeps.
  ProfileContext context_;
  std::vector<Origin> origins_;  // By tensor.
  std::vector<int> kinds_;       // By node.
  std::vector<int> examples_;    // By kind: its first node.
  std::map<std::pair<int, Factors>, OpPrice> op_prices_;
  std::map<std::tuple<Shape, DType, Sharding, Sharding>, double> conversions_;
};

}  // namespace tessera::planner
