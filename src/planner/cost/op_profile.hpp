#pragma once

#include <vector>

#include "tessera/machine/target.hpp"
#include "tessera/sharding/strategy.hpp"

namespace tessera::planner {

// Bytes on one rank. Activations count the inputs as well as the result, so a sum over ops is not a peak.
struct MemoryCost {
  int64_t activation = 0, parameter = 0, temp = 0, buffer = 0;
};

struct SavedTensor {
  TensorId tensor = no_tensor;
  TensorType shard;
  Sharding sharding;
  bool gradient = false;  // A loss forms its input's gradient in the forward pass, and keeps that.
};

struct OpCollective {
  CollectiveKind kind{};
  int64_t bytes = 0;  // Of its larger side.
  Axes axes = 0;
};

struct PassProfile {
  double operations = 0;
  MemoryCost memory;
  std::vector<Kernel> kernels;
  std::vector<OpCollective> collectives;
};

// One op under one strategy, for one microbatch on one rank, before fusion. All but the operation counts follows from
// the kernels that the op emits, so it cannot disagree with them.
struct OpProfile {
  PassProfile forward, backward;
  std::vector<SavedTensor> saved;  // Without parameters and constants.
};

struct ProfileContext {
  const Graph& graph;
  const Mesh& mesh;
  Target target;
  std::vector<bool> trained;  // By tensor: whether it has a gradient. Empty without training.
};

OpProfile profile_op(const ProfileContext& context, const Node& node, const Strategy& strategy);

}  // namespace tessera::planner
