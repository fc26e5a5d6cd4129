#include "tessera/pipeline/stages.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "tessera/core/error.hpp"

namespace tessera {
namespace {

std::vector<Stage> empty_stages(std::span<const int> starts, int sections) {
  if (starts.empty() || starts.front() != 0 || starts.back() >= sections ||
      std::ranges::adjacent_find(starts, std::greater_equal()) != starts.end()) {
    fail("stages cannot start at [{}] in a graph of {} sections", fmt::join(starts, ", "), sections);
  }
  std::vector<Stage> stages(starts.size());
  for (size_t stage = 0; stage < starts.size(); ++stage) {
    stages[stage].sections = {starts[stage], stage + 1 < starts.size() ? starts[stage + 1] : sections};
  }
  return stages;
}

}  // namespace

int stage_of(std::span<const int> starts, int section) {
  return static_cast<int>(std::ranges::upper_bound(starts, section) - starts.begin()) - 1;
}

Stages stage_policy(const Graph& graph, std::span<const int> starts) {
  Stages result{.stages = empty_stages(starts, static_cast<int>(graph.sections.size()))};

  // Nodes are in the order of their sections, so each tensor's stages come out ascending.
  std::vector<std::vector<int>> readers(graph.tensors.size());
  for (const Node& node : graph.nodes) {
    const int stage = stage_of(starts, node.section);
    for (const TensorId input : node.inputs) {
      if (readers[input].empty() || readers[input].back() != stage) readers[input].push_back(stage);
    }
  }

  for (TensorId id = 0; id < std::ssize(graph.tensors); ++id) {
    const Role role = graph.tensors[id].role;
    const int writer = stage_of(starts, graph.tensors[id].section);
    for (const int reader : readers[id]) {
      Stage& stage = result.stages[reader];
      if (role == Role::parameter) stage.parameters.push_back(id);
      if (role == Role::constant) stage.buffers.push_back(id);
      if (role == Role::activation && reader != writer) stage.inputs.push_back(id);
    }
    if (role == Role::parameter && readers[id].size() > 1) result.shared.push_back({id, readers[id]});
    if (role == Role::activation && !readers[id].empty() && readers[id].back() != writer) {
      result.stages[writer].outputs.push_back(id);
    }
  }
  return result;
}

}  // namespace tessera
