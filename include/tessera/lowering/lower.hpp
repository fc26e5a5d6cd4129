#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "tessera/lowering/plan.hpp"
#include "tessera/memory/chunks.hpp"

namespace tessera {

// Two of these are one buffer where they would hold the same in the same pool: on one rank, and in fp32.
// All are absent on a pipeline rank that does not hold the chunk.
struct ChunkBuffers {
  Ref gathered;  // The whole chunk, in its compute type, if it is kept whole.
  Ref shard;     // This rank's part of it.
  Ref master;    // That part in fp32.
  Ref first_moment, second_moment;
};

// Where a step's integer feeds lie in the one block in which they travel to the device. StepValues come first.
struct FeedLayout {
  int64_t coordinates = 0;
  std::map<TensorId, int64_t> rows;  // The byte offsets of those that have a row for each sample.
  int64_t bytes = 0;
  int64_t sorted_samples = 0;  // See Emitter.
};

// One pipeline rank's persistent buffers. They are the first buffers of each of its programs, in the same places.
struct StateLayout {
  std::vector<Buffer> buffers;
  std::vector<ChunkPlacement> placements;
  std::vector<ChunkBuffers> chunks;
  std::vector<Ref> constants;  // One for each of the graph's, absent unless the pipeline rank uses it.
  Ref feeds, host_feeds;
  // On the host, with a row for each of the rank's samples, and absent unless the pipeline rank uses them. They are
  // large, so they travel a microbatch at a time. Outputs have the type of the graph's.
  Ref inputs, target_values, outputs;
  Ref totals, host_totals;
  int64_t device_bytes = 0, host_bytes = 0;  // The arenas, which all its programs share.
};

// Programs and states are by pipeline rank.
struct CompiledModel {
  Graph graph;
  std::vector<Sharding> parameter_shardings;
  ChunkLayout chunk_layout;
  std::vector<std::vector<int>> chunk_pipeline_ranks;  // Those that hold each chunk, ascending.
  FeedLayout feed_layout;
  std::vector<StateLayout> states;
  // By microbatch: the device whose ranks get a network's outputs. Only a job without an optimizer has any.
  std::vector<int> output_pipeline_ranks;
  JobProgram train;  // Empty without an optimizer.
  JobProgram evaluate;
  // Brings the weights that kernels read up to date with the master weights: after loading, and between a training
  // step, which leaves its gathers to the next, and an evaluation.
  JobProgram sync_weights;
  // The most of any rank.
  int64_t device_bytes = 0, host_bytes = 0;
  int64_t offload_bytes = 0;  // Model state that a step copies between host and device.
};

// `optimizer` is null for a job that only evaluates. The result may be past the placement's limit if nothing fits.
CompiledModel lower(Graph graph, const Plan& plan, const OptimizerSettings* optimizer);

}  // namespace tessera
