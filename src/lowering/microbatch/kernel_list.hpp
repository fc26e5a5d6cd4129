#pragma once

#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "tessera/graph/differentiate.hpp"
#include "tessera/lowering/microbatch.hpp"

// The passes that turn a graph into the code of one microbatch, in the order in which they run.
namespace tessera::lowering {

// The graph, and how the mesh holds it.
struct ShardedGraph {
  const Graph& graph;
  const Gradients& gradients;
  const Plan& plan;
  // Of every tensor as it is written or stored. A parameter and its gradient are stored as its first user wants them.
  std::vector<Sharding> shardings;
  std::vector<int> stage_of;                // By section.
  std::map<TensorId, int64_t> run_samples;  // By derived feed. See View.
};
ShardedGraph shard_graph(const Graph& graph, const Gradients& gradients, const Plan& plan);

// Here a Ref's slot is a value.
struct Item {
  std::variant<Kernel, Communication, Transfer> operation;
  int section = 0;
  Pass pass = Pass::forward;
  int node = 0;

  Kernel* kernel() { return std::get_if<Kernel>(&operation); }
  const Kernel* kernel() const { return std::get_if<Kernel>(&operation); }
};
std::vector<Operand> operands_of(const Item& item);
void rewrite_operands(Item& item, const std::function<Ref(const Operand&)>& replacement);

// One microbatch on one rank of each stage, pass after pass.
struct KernelList {
  std::vector<Value> values;
  std::vector<Item> items;

  Ref add_value(Value value) {
    values.push_back(std::move(value));
    return {.slot = static_cast<int32_t>(values.size()) - 1};
  }
};

// Whether the item gives the operand its value. Recording a maximum does not count, since doing that again does no
// harm.
inline bool is_produced(const Operand& operand) {
  return operand.access != Access::read && operand.elements.content != Content::range;
}
// Not if it adds to the loss, to a gradient or to other state.
bool is_repeatable(const Item& item, const KernelList& list);

// The indices of the first and last items that use a value, and how many operands name it.
struct Uses {
  int first = -1, last = -1;
  int count = 0;
};
std::vector<Uses> uses_of(const KernelList& list);

// Appends to a list, as part of one section's pass.
struct ListWriter {
  KernelList list;
  int section = 0;
  Pass pass = Pass::forward;
  int node = 0;

  Ref temporary(const std::string& name, int64_t bytes) { return list.add_value({name, section, bytes}); }
  void append(const std::variant<Kernel, Communication, Transfer>& operation) {
    list.items.push_back({operation, section, pass, node});
  }
};

// The operand that holds a rank's position along these axes.
Ref position_along(Axes axes, const Graph& graph);
// Appends the cheapest way from one sharding to another, and returns where the result is.
Ref emit_conversion(ListWriter& writer, const ShardedGraph& sharded, TensorId tensor, Ref value, const Sharding& from,
                    const Sharding& to);

KernelList emit_kernels(const ShardedGraph& sharded, Backward backward);
// Starts the backward pass of each run of whole and joined sections by computing again what it would have kept.
void recompute_sections(KernelList& list, const ShardedGraph& sharded);
// Makes single values again just before the backward pass reads them: what was gathered along the sequence, and what
// selective sections can do without.
void remake_values(KernelList& list, const ShardedGraph& sharded);
void fuse_kernels(KernelList& list, const std::vector<int>& stage_of, const Target& target);
// Makes both 8-bit copies of a value in one pass, and in the kernel that computes the value where that can.
void fuse_quantizers(KernelList& list, const std::vector<int>& stage_of);
// Cuts a forward product and the collective beside it into chunks of tokens, so that each runs during the other. In the
// backward pass, the weight gradient overlaps the collective already.
void overlap_in_chunks(KernelList& list, const Plan& plan);
// Ends each stage's pass with transfers of the values that other stages read.
void cut_stages(KernelList& list, const std::vector<int>& stage_of);
// Lets an item overwrite an input that nothing needs afterwards.
void work_in_place(KernelList& list);
void grant_workspaces(KernelList& list, const Target& target);

// Cuts the list into routines, at each section, pass and communication. Values that one routine uses go in its scratch
// slot, and those that a section keeps for a later pass in a frame. Equal routines are one.
OutlinedCode outline_routines(KernelList list, const Graph& graph);
// All of the above.
OutlinedCode outline_of(const ShardedGraph& sharded, Backward backward);

}  // namespace tessera::lowering
