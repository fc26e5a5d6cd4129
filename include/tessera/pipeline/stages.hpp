#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tessera/graph/graph.hpp"
#include "tessera/pipeline/schedule.hpp"

namespace tessera {

// A run of consecutive sections, with all that they need and give. Every list is in ascending order. An activation
// goes straight from the stage that makes it to each that reads it, so the stages that it skips do not list it.
struct Stage {
  Range sections;
  std::vector<TensorId> parameters, buffers;  // Buffers are the graph's constants. Only those that its nodes use.
  std::vector<TensorId> inputs, outputs;      // Activations that come from any earlier stage, or go to any later one.
};

struct SharedParameter {
  TensorId tensor = no_tensor;
  std::vector<int> stages;
};

struct Stages {
  std::vector<Stage> stages;
  std::vector<SharedParameter> shared;
};

// `starts` has each stage's first section, ascending from 0. Works on any graph.
Stages stage_policy(const Graph& graph, std::span<const int> starts);
int stage_of(std::span<const int> starts, int section);

// The starts that minimise the largest stage cost, and then the sum of the costs' squares. Every stage has a section.
// With fewer sections than stages, it refuses with what would work.
std::vector<int> balanced_cuts(std::span<const double> section_costs, int stages);
// With several stages a rank, the slowest rank sets the step time, so sections move while that reduces its load.
std::vector<int> balanced_cuts(std::span<const double> section_costs, const Schedule& schedule);
// The same, by Op::cost.
std::vector<int> balanced_cuts(const Graph& graph, const Schedule& schedule);
void require_sections(int64_t sections, int stages);

// From parallel.stage_layers: the first stage also has the first section, and the last stage the last. Refuses a wrong
// length or sum, or an empty stage.
std::vector<int> cuts_from_layers(int64_t sections, std::span<const int64_t> layers, int stages);

}  // namespace tessera
