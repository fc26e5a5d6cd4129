#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "program_passes.hpp"
#include "tessera/pipeline/stages.hpp"
#include "tessera/sharding/shard.hpp"

namespace tessera::lowering {
namespace {

class StateBuffers {
 public:
  explicit StateBuffers(std::vector<Buffer>& buffers) : buffers_(buffers) {}

  Ref add(const std::string& name, int64_t bytes, BufferUse use, Pool pool) {
    int64_t& end = ends_.at(static_cast<size_t>(pool));
    buffers_.push_back({name, pool, bytes, true, end, use});
    end = checked_add(end, round_up(bytes, buffer_alignment));
    return {.slot = static_cast<int32_t>(buffers_.size()) - 1};
  }

  ChunkBuffers add_chunk(size_t index, const Chunk& chunk, const ChunkPlacement& placement,
                         const std::vector<std::string>& slots) {
    const auto add_shard = [&](const std::string& part, DType type, BufferUse use, Pool pool) {
      return add(fmt::format("chunk.{}.{}", index, part), chunk.shard_elements() * size_of(type), use, pool);
    };
    const Pool shard_pool = placement.weights == WeightPlacement::host_shard ? Pool::host : Pool::device;
    ChunkBuffers own;
    if (placement.weights == WeightPlacement::gathered) {
      own.gathered = add(fmt::format("chunk.{}", index), chunk.elements * size_of(chunk.compute), BufferUse::weights,
                         Pool::device);
    }
    own.shard = own.gathered && chunk.ranks == 1 ? own.gathered
                                                 : add_shard("shard", chunk.compute, BufferUse::weights, shard_pool);
    if (chunk.group == ParameterGroup::base) return own;
    const bool is_master = chunk.compute == DType::f32 && shard_pool == placement.optimizer;
    own.master = is_master ? own.shard : add_shard("master", DType::f32, BufferUse::optimizer, placement.optimizer);
    for (const std::string& slot : slots)
      own.slots.push_back(add_shard(slot, DType::f32, BufferUse::optimizer, placement.optimizer));
    return own;
  }

 private:
  std::vector<Buffer>& buffers_;
  std::array<int64_t, 2> ends_{};
};

std::vector<ParameterShard> shards_of(const ShardedGraph& sharded) {
  const Graph& graph = sharded.graph;
  const Mesh& mesh = sharded.plan.mesh;
  std::map<TensorId, std::vector<int>> users;
  const Stages policy = stage_policy(graph, sharded.plan.stage_starts);
  for (int stage = 0; stage < std::ssize(policy.stages); ++stage) {
    for (const TensorId parameter : policy.stages[stage].parameters) users[parameter].push_back(stage);
  }
  std::vector<ParameterShard> shards;
  for (const Parameter& parameter : graph.parameters) {
    const Sharding& sharding = sharded.shardings[parameter.tensor];
    const TensorType type = shard_type(graph.type(parameter.tensor), sharding, mesh);
    const Axes replicas = axes_with(sharding, Layout::Kind::replicated, mesh);
    ChunkKind kind{.stages = users.at(parameter.tensor),
                   .replicas = replicas,
                   .ranks = mesh.size(replicas),
                   .compute = type.dtype,
                   .group = parameter.group};
    if (!kind.frozen())
      kind.copied_gradient = axes_with(sharded.shardings[parameter.gradient], Layout::Kind::replicated, mesh);
    shards.push_back({kind, type.elements(), graph.tensors[parameter.tensor].section});
    if (parameter.group == ParameterGroup::hidden)
      shards.back().pieces = matrices_in(parameter, with_whole_matrices(parameter, sharding), mesh);
  }
  return shards;
}

}  // namespace

std::vector<ParameterShard> parameter_shards(Graph graph, const Plan& plan) {
  const Gradients gradients = differentiate(graph);
  return shards_of(shard_graph(graph, gradients, plan));
}

ChunkBytes bytes_of(const Chunk& chunk, const Optimizer* optimizer) {
  const int64_t wide = size_of(DType::f32);
  return {.ranks = chunk.ranks,
          .weights = chunk.elements * size_of(chunk.compute),
          .gradient = optimizer == nullptr || chunk.frozen() ? 0 : chunk.elements * wide,
          .optimizer =
              chunk.frozen() ? 0 : chunk.shard_elements() * wide * (1 + std::ssize(slots_of(optimizer, chunk.group))),
          .weights_are_master = chunk.compute == DType::f32,
          .frozen = chunk.frozen()};
}

void lay_out_chunks(const ShardedGraph& sharded, const Schedule& schedule, const Optimizer* optimizer,
                    CompiledModel& model) {
  const Plan& plan = sharded.plan;
  const std::vector<ParameterShard> shards = shards_of(sharded);
  model.chunk_layout = pack_chunks(
      shards, plan.search_chunk_bytes ? least_wasteful_chunk_bytes(shards, plan.chunk_bytes) : plan.chunk_bytes);
  std::vector<std::set<int>> stage_ranks(schedule.stages);
  for (int pipeline_rank = 0; pipeline_rank < std::ssize(schedule.actions); ++pipeline_rank) {
    for (const Action& action : schedule.actions[pipeline_rank]) stage_ranks[action.stage].insert(pipeline_rank);
  }
  for (const Chunk& chunk : model.chunk_layout.chunks) {
    std::set<int> pipeline_ranks;
    for (const int stage : chunk.stages) pipeline_ranks.insert(stage_ranks[stage].begin(), stage_ranks[stage].end());
    model.chunk_pipeline_ranks.emplace_back(pipeline_ranks.begin(), pipeline_ranks.end());
    model.chunk_slots.push_back(slots_of(optimizer, chunk.group));
  }
}

StateLayout lay_out_state(const Context& context, const std::vector<bool>& used, int pipeline_rank,
                          std::vector<ChunkPlacement> placements) {
  const CompiledModel& model = context.model;
  StateLayout state{.placements = std::move(placements)};
  StateBuffers buffers(state.buffers);
  state.chunks.resize(model.chunk_pipeline_ranks.size());
  for (size_t chunk = 0; chunk < state.chunks.size(); ++chunk) {
    if (!std::ranges::binary_search(model.chunk_pipeline_ranks[chunk], pipeline_rank)) continue;
    const Chunk& own = model.chunk_layout.chunks[chunk];
    state.chunks[chunk] = buffers.add_chunk(chunk, own, state.placements[chunk], model.chunk_slots[chunk]);
  }
  for (int index = 0; index < std::ssize(model.ports.buffers); ++index) {
    const Buffer& port = model.ports.buffers[index];
    const bool needed = index < PortLayout::shared_count || used[Placeholders(model).port(index)];
    state.ports.push_back(needed ? buffers.add(port.name, port.bytes, BufferUse::data, port.pool) : Ref{});
  }
  return state;
}

}  // namespace tessera::lowering
