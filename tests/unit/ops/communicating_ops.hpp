#pragma once

#include "tessera/graph/graph.hpp"

// Ops on [samples, sequence, features] in fp32 that use what no model uses yet: every kind of collective, and state.
namespace tessera::test {

// Position s takes the features of position s - 1, in a ring.
TensorId roll(Graph& graph, const std::string& name, TensorId x);

enum class Summation : uint8_t { all_reduce, scatter_and_gather, all_to_all };
// Adds the sum over the samples to each sample. Training also adds that sum to `state`, if it is given.
TensorId add_total(Graph& graph, const std::string& name, TensorId x, Summation summation, TensorId state = no_tensor);

}  // namespace tessera::test
