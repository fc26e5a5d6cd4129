#include <fmt/format.h>

#include "plan_file.hpp"
#include "tessera/core/error.hpp"

namespace tessera::planner {

void check_pins(const PlanRequest& request, const PlannedModel& model, const std::string& where) {
  const Plan& plan = model.plan;
  const ParallelSettings& parallel = request.settings.parallel;
  const MemorySettings& memory = request.settings.memory;
  const PlacementOptions& placement = plan.placement;
  const auto require = [&](const char* key, bool agrees) {
    if (agrees || !request.deck.has(key)) return;
    refuse("{}: it contradicts {} ({})", where, key, request.deck.origin(key));
  };
  const auto sections = std::ssize(model.compiled.graph.sections);
  std::vector<int64_t> layers;
  for (size_t stage = 0; stage < plan.stage_starts.size(); ++stage) {
    const int64_t end = stage + 1 < plan.stage_starts.size() ? plan.stage_starts[stage + 1] : sections - 1;
    layers.push_back(end - std::max(plan.stage_starts[stage], 1));
  }
  require("parallel.pipeline", parallel.pipeline == plan.mesh.pipeline);
  require("parallel.data", parallel.data == plan.mesh.data());
  require("parallel.tensor", parallel.tensor == plan.mesh.tensor());
  require("parallel.context", parallel.context == plan.mesh.context());
  if (request.model.experts > 0) require("parallel.expert", parallel.expert == plan.mesh.expert());
  require("parallel.sharding", parallel.sharding != ShardingChoice::megatron || model.sharding == "megatron");
  if (parallel.sequence_parallel && plan.mesh.tensor() > 1)
    require("parallel.sequence_parallel", parallel.sequence_parallel == splits_sequence(plan));
  require("parallel.random_strategies", model.sharding == "random");
  require("parallel.schedule", parallel.schedule == plan.schedule);
  require("parallel.virtual_stages", parallel.virtual_stages == plan.virtual_stages);
  require("parallel.microbatch_size", parallel.microbatch_size >= plan.microbatch_size);
  require("parallel.stage_layers", parallel.stage_layers == layers);
  const char* wanted = memory.recompute == Recompute::full   ? "full"
                       : memory.recompute == Recompute::none ? "none"
                                                             : "selective";
  require("memory.recompute", std::string_view(wanted) == recompute_word(plan, model.compiled.graph));
  require("memory.reduce_gradients", memory.reduce_gradients == placement.reduce_gradients);
  require("memory.max_prefetch", memory.max_prefetch >= placement.max_prefetch);
  require("memory.chunk_size", memory.chunk_size == plan.chunk_bytes);
  const bool is_static = placement.policy == "static";
  require("memory.placement", is_static);
  require("memory.shard_param_frac", is_static && memory.shard_param_frac == placement.shard_param_frac);
  require("memory.offload_optim_frac", is_static && memory.offload_optim_frac == placement.offload_optim_frac);
  require("memory.offload_param_frac", is_static && memory.offload_param_frac == placement.offload_param_frac);
}

}  // namespace tessera::planner
