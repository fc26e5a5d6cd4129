#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "tessera/lowering/plan.hpp"
#include "tessera/memory/chunks.hpp"
#include "tessera/optim/optimizer.hpp"

// The first half of lowering: the code of one microbatch, and the state that it needs. The planner prices these.
namespace tessera::lowering {

// Whether a value is part of making an activation whole from its shards.
enum class Gathered : uint8_t { no, along_sequence, otherwise };

// Something that kernels read and write. The first values are the graph's tensors, under the same numbers.
struct Value {
  std::string name;
  int section = 0;
  int64_t bytes = 0;
  Role role = Role::activation;
  BufferUse use = BufferUse::activations;
  Gathered gathered = Gathered::no;
};

// A collective along mesh axes, which has no communicator yet.
struct Communication {
  Collective collective;
  Axes axes = 0;
  int64_t in_bytes = 0, out_bytes = 0;
};

// Gives a later or an earlier stage, or the host, its own copy of a value.
struct Transfer {
  Ref from, to;
  int64_t bytes = 0;
  int to_stage = 0;
};

struct RoutineCall {
  int routine = 0;
  std::vector<int> values;  // One for each bound slot.
};

// One section's part in one pass.
using SectionCode = std::vector<std::variant<RoutineCall, Communication, Transfer>>;

struct OutlinedCode {
  std::vector<Value> values;
  std::vector<Routine> routines;
  std::map<std::pair<Pass, int>, SectionCode> code;
};

enum class Backward : uint8_t { none, whole, split };

// Of the plan it reads only the target, mesh, cluster, strategies, tensor chunks, stages and recomputation.
OutlinedCode lower_microbatch(Graph graph, const Plan& plan, Backward backward);
// By parameter. Their kinds name the stages of the plan.
std::vector<ParameterShard> parameter_shards(Graph graph, const Plan& plan);
ChunkBytes bytes_of(const Chunk& chunk, const Optimizer* optimizer);

}  // namespace tessera::lowering
