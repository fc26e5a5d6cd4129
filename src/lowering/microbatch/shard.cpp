#include "tessera/sharding/shard.hpp"

#include <bit>
#include <numeric>

#include "kernel_list.hpp"
#include "tessera/core/error.hpp"
#include "tessera/pipeline/stages.hpp"

namespace tessera::lowering {

ShardedGraph shard_graph(const Graph& graph, const Gradients& gradients, const Plan& plan) {
  if (plan.strategies.size() != graph.nodes.size()) fail("the plan's strategies are for another graph");
  ShardedGraph sharded{graph, gradients, plan, std::vector<Sharding>(graph.tensors.size())};
  std::vector<Sharding>& shardings = sharded.shardings;
  const auto shard_rows = [&](TensorId tensor, std::optional<size_t> context_dimension) {
    shardings[tensor] = rows_sharding(plan.mesh);
    if (const Axes context = plan.mesh.context_axes(); context != 0 && context_dimension)
      shardings[tensor][std::countr_zero(context)] = Layout::split(static_cast<int>(*context_dimension));
  };
  for (const Feed& feed : graph.feeds) {
    shard_rows(feed.tensor, feed.context_dimension);
    if (feed.derive != nullptr) sharded.run_samples[feed.tensor] = plan.microbatch_size;
  }
  for (const Result& result : graph.results) {
    if (result.host != no_tensor) shard_rows(result.host, result.context_dimension);
  }
  std::set<TensorId> states_seen;
  // Backwards, so that a parameter's first user decides its sharding.
  for (size_t index = graph.nodes.size(); index-- > 0;) {
    const Node& node = graph.nodes[index];
    const Strategy& strategy = plan.strategies[index];
    for (size_t output = 0; output < node.outputs.size(); ++output)
      shardings[node.outputs[output]] = strategy.output(node, output);
    for (size_t input = 0; input < node.inputs.size(); ++input) {
      const TensorId tensor = node.inputs[input];
      const Sharding wanted = strategy.input(node, input);
      const Role role = graph.tensors[tensor].role;
      if (role == Role::state && !states_seen.insert(tensor).second && shardings[tensor] != wanted)
        fail("ops update {} in different shardings", graph.full_name(tensor));
      if (role == Role::parameter || role == Role::state) shardings[tensor] = wanted;
      if (const TensorId gradient = gradients.of_node[index].inputs[input]; gradient != no_tensor) {
        shardings[gradient] = strategy.gradient(wanted);
      }
      // Each reader's shard must hold whole runs.
      if (const auto run = sharded.run_samples.find(tensor); run != sharded.run_samples.end())
        run->second = std::gcd(run->second, shard_type(graph.type(tensor), wanted, plan.mesh).shape[0]);
    }
  }
  for (int section = 0; section < std::ssize(graph.sections); ++section)
    sharded.stage_of.push_back(stage_of(plan.stage_starts, section));
  return sharded;
}

}  // namespace tessera::lowering
