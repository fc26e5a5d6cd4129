#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "tessera/lowering/plan.hpp"
#include "tessera/memory/chunks.hpp"
#include "tessera/optim/optimizer.hpp"

namespace tessera {

// Two of these alias where they would hold the same bytes in the same pool, as with one rank or in fp32. All are absent
// on a pipeline rank that does not hold the chunk.
struct ChunkBuffers {
  Ref gathered;            // The whole chunk, in its compute type, if it is kept whole.
  Ref shard;               // This rank's part of it.
  Ref master;              // That part in fp32. The base under adapters has none.
  std::vector<Ref> slots;  // The optimizer's, for the same part.
};

// Where a feed, a result, a constant or a state tensor lies.
struct Port {
  int buffer = 0;  // Index into PortLayout::buffers.
  int64_t offset = 0;
  int64_t stride = 0;       // From one microbatch's rows to the next one's.
  int64_t run_samples = 0;  // See View.
};

// The persistent buffers other than the chunks'. Rows that are streamed, either way, have one each on the host.
struct PortLayout {
  // All other feeds share a buffer, which starts with StepValues. All sums share one, which starts with StepTotals. A
  // step copies `host_feeds` to `feeds`, and `totals` to `host_totals`.
  enum Shared : int { feeds, host_feeds, totals, host_totals, shared_count };

  std::vector<Buffer> buffers;
  std::map<TensorId, Port> places;
  Range ranges;          // The part of `feeds` that holds the graph's ranges. A training step copies it back.
  int microbatches = 0;  // How many microbatches' rows the buffers hold.
};

// Bytes for each BufferUse.
struct MemoryUse {
  int64_t weights = 0, gradients = 0, optimizer = 0, activations = 0, scratch = 0, data = 0;

  int64_t total() const { return weights + gradients + optimizer + activations + scratch + data; }
};

// One pipeline rank's persistent buffers. They are the first buffers of each of its programs, in the same places.
struct StateLayout {
  std::vector<Buffer> buffers;
  std::vector<ChunkPlacement> placements;
  std::vector<ChunkBuffers> chunks;
  std::vector<Ref> ports;  // One for each of PortLayout's buffers, absent unless the pipeline rank uses it.
  int64_t device_bytes = 0, host_bytes = 0;  // The arenas, which all its programs share.
  // By pool: what is live when the step holds most. A buffer is live for as long as a transfer may be using it.
  std::array<MemoryUse, 2> at_peak;

  bool touches_port(const Copy& copy) const;
};

namespace entry {
inline constexpr const char* train = "train";  // Only with an optimizer.
inline constexpr const char* evaluate = "evaluate";
// Brings the weights that kernels read up to date with the master weights: after loading, and between a training step,
// which defers its all-gathers to the next step, and an evaluation.
inline constexpr const char* sync_weights = "sync_weights";
}  // namespace entry

// Programs and states are by pipeline rank.
struct CompiledModel {
  Graph graph;
  std::vector<Sharding> shardings;  // By tensor: as it is written or stored.
  ChunkLayout chunk_layout;
  std::vector<std::vector<int>> chunk_pipeline_ranks;  // Those that hold each chunk, ascending.
  std::vector<std::vector<std::string>> chunk_slots;   // The names of each chunk's optimizer slots.
  PortLayout ports;
  std::vector<StateLayout> states;
  std::vector<int> output_pipeline_ranks;  // By microbatch: the one that gets the results that are rows.
  std::map<std::string, JobProgram> entry_points;
  // The maximum over the ranks.
  int64_t device_bytes = 0, host_bytes = 0;
  int64_t offload_bytes = 0;        // Model state that a step copies between host and device.
  int64_t placed_instructions = 0;  // Over all attempts to meet the limit: a measure of what lowering took.

  bool trains() const { return entry_points.contains(entry::train); }
  // What the job repeats, and the plan is made for.
  const JobProgram& step() const { return entry_points.at(trains() ? entry::train : entry::evaluate); }
};

// A planner's trial needs only the step, and no names for its activations. It has no pipeline ranks after the first
// that is past the placement's limit.
enum class Entries : uint8_t { all, trial };

// `optimizer` is null for a job that only evaluates. The result may be past the placement's limit if nothing fits.
CompiledModel lower(Graph graph, const Plan& plan, const Optimizer* optimizer, Entries entries = Entries::all);

}  // namespace tessera
