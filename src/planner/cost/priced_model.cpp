#include "priced_model.hpp"

#include <algorithm>
#include <set>

#include "../tuning.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/graph/differentiate.hpp"
#include "tessera/sharding/shard.hpp"

namespace tessera::planner {

using lowering::Backward;

PricedModel::PricedModel(const Graph& graph, const Plan& plan, Sharder its_sharder, const MeshLinks& links,
                         int64_t& effort)
    : sharder(its_sharder),
      microbatch_size(plan.microbatch_size),
      strategies(plan.strategies),
      links_(links),
      effort_(effort),
      short_(shorten(graph, sharder == Sharder::random ? INT32_MAX : 3, tuning::least_nodes_of_block)),
      plan_(plan) {
  const Graph& brief = short_.graph;
  plan_.stage_starts = {0};
  plan_.strategies.resize(brief.nodes.size());
  for (size_t node = graph.nodes.size(); node-- > 0;) plan_.strategies[short_.node_of[node]] = strategies[node];
  find_crossings(graph);
  for (const Feed& feed : graph.feeds) {
    const auto bytes = static_cast<double>(graph.type(feed.tensor).bytes()) / plan.mesh.data() /
                       (feed.context_dimension ? plan.mesh.context() : 1);
    feed_bytes += feed.streamed ? 0 : bytes;
    const auto reader = std::ranges::find_if(graph.nodes, [&](const Node& node) {
      return feed.streamed && std::ranges::count(node.inputs, feed.tensor) > 0;
    });
    if (reader != graph.nodes.end()) streamed.push_back({feed.tensor, 0, reader->section, bytes});
  }

  parameters = lowering::parameter_shards(brief, plan_);
  std::map<TensorId, int> numbers;
  for (const Parameter& parameter : brief.parameters) numbers.emplace(parameter.tensor, numbers.size());
  parameters_read.resize(brief.sections.size());
  std::vector<int> nodes(brief.sections.size());
  for (const Node& node : brief.nodes) {
    ++nodes[node.section];
    std::vector<int>& read = parameters_read[node.section];
    for (const TensorId input : node.inputs) {
      if (numbers.contains(input) && std::ranges::count(read, numbers[input]) == 0) read.push_back(numbers[input]);
    }
  }
  layered_ = std::ssize(brief.sections) == sections() && 2 * std::ranges::count_if(nodes, [](int count) {
                                                           return count >= tuning::least_nodes_of_block;
                                                         }) < sections() - 2;
  effort_ += tuning::effort_of_node * std::ssize(graph.nodes);
}

void PricedModel::find_crossings(const Graph& graph) {
  const std::vector<bool> trained = needs_gradients(graph);
  std::set<std::pair<TensorId, int>> seen;
  for (const Node& node : graph.nodes) {
    for (const TensorId input : node.inputs) {
      const Tensor& tensor = graph.tensors[input];
      if (tensor.role != Role::activation || tensor.section == node.section ||
          !seen.emplace(input, node.section).second)
        continue;
      const Node& writer = graph.nodes[tensor.writer];
      const Sharding sharding =
          strategies[tensor.writer].output(writer, std::ranges::find(writer.outputs, input) - writer.outputs.begin());
      crossings.push_back({input, tensor.section, node.section,
                           static_cast<double>(shard_type(tensor.type, sharding, plan_.mesh).bytes()), trained[input]});
    }
  }
}

bool PricedModel::suits_any_data_axis() {
  if (!uses_data_axis_) price(0, std::nullopt, Backward::whole, false);
  const auto splits_samples = [](const Strategy& strategy) {
    return strategy.factors[data_axis] == FactorRule::sample;
  };
  return uses_data_axis_ == false && std::ranges::all_of(strategies, splits_samples);
}

const SectionPrice& PricedModel::price(int section, std::optional<Recomputation> recomputation, Backward backward,
                                       bool messages) {
  auto& both =
      prices_.at(recomputation ? 1 + static_cast<size_t>(*recomputation) : 0).at(static_cast<size_t>(backward));
  if (both[0].empty()) {
    heartbeat();
    const auto count = static_cast<int>(short_.graph.sections.size());
    plan_.recomputed.clear();
    for (int own = 0; recomputation && own < count; ++own) plan_.recomputed[own] = *recomputation;
    const lowering::OutlinedCode code = lowering::lower_microbatch(short_.graph, plan_, backward);
    for (const bool has_messages : {false, true}) {
      both.at(has_messages ? 1 : 0) =
          price_sections(code, count, links_, compute_stretch(links_.rates(), links_.ranks(), has_messages));
    }
    const auto on_data_axis = [](const auto& item) {
      const auto* collective = std::get_if<lowering::Communication>(&item);
      return collective != nullptr && has_axis(collective->axes, data_axis);
    };
    uses_data_axis_ = uses_data_axis_ == true || std::ranges::any_of(code.code, [&](const auto& part) {
                        return std::ranges::any_of(part.second, on_data_axis);
                      });
    effort_ += tuning::effort_of_lowered_node * std::ssize(short_.graph.nodes);
  }
  return both.at(messages ? 1 : 0)[short_.section_of[section]];
}

SectionPrices PricedModel::exact_prices(const Plan& plan, Backward backward) {
  Plan own = plan_;
  own.stage_starts = plan.stage_starts;
  own.recomputed = plan.recomputed;
  effort_ += tuning::effort_of_lowered_node * std::ssize(short_.graph.nodes);
  return price_sections(lowering::lower_microbatch(short_.graph, own, backward), sections(), links_,
                        compute_stretch(links_.rates(), links_.ranks(), plan.mesh.pipeline > 1));
}

}  // namespace tessera::planner
