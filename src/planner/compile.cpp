#include <algorithm>

#include "parts.hpp"
#include "tessera/analysis/simulator.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/core/units.hpp"
#include "tessera/models/model.hpp"

namespace tessera::planner {

DeviceDefaults device_defaults(DeviceKind kind) {
  if (kind == DeviceKind::cuda) return {65536, 1 * GiB, 2 * GiB};
  return {2048, 128 * MiB, 256 * MiB};
}

Plan base_plan(const PlanRequest& request) {
  const Resources& resources = request.resources;
  const Precision precision = request.settings.run.precision;
  const bool suits_bf16 = resources.target.kind == DeviceKind::cuda && request.architecture.family != Family::network;
  const bool bf16 = precision == Precision::automatic ? suits_bf16 : precision == Precision::bf16;
  Plan plan{.target = resources.target, .compute = bf16 ? DType::bf16 : DType::f32};
  plan.cluster = resources.cluster.value_or(plan.cluster);
  plan.cluster.node_devices = static_cast<int>(std::ranges::count(resources.nodes, resources.nodes.front()));
  return plan;
}

bool uses_solver(const ParallelSettings& parallel) {
  if (parallel.random_strategies) return false;
  return parallel.sharding == ShardingChoice::solver ||
         (parallel.sharding == ShardingChoice::automatic && !parallel.sequence_parallel);
}

std::shared_ptr<const Optimizer> optimizer_of(const PlanRequest& request) {
  return request.training ? make_optimizer(request.settings.optimizer) : nullptr;
}

Graph graph_for(const PlanRequest& request, const Plan& plan) {
  heartbeat();
  const Settings& settings = request.settings;
  const Mesh& mesh = plan.mesh;
  return build_model({.architecture = request.architecture,
                      .samples = plan.microbatch_size * mesh.data(),
                      .sequence = settings.row_length(),
                      .compute = plan.compute,
                      .init_std = settings.model.init_std,
                      .dropout = settings.model.dropout,
                      .seed = settings.run.seed,
                      .logit_bytes = device_defaults(plan.target.kind).logit_bytes,
                      .vocabulary_parts = settings.parallel.random_strategies ? mesh.size(all_axes) : mesh.tensor(),
                      .freeze = settings.model.freeze,
                      .packed = settings.has_positions(),
                      // A GPU's libraries take their sizes from the host, which does not wait to learn them.
                      .skips_unscored = settings.has_positions() && plan.target.kind == DeviceKind::cpu,
                      .lora = settings.lora,
                      .objective = settings.train.objective,
                      .dpo_beta = settings.train.dpo_beta,
                      .z_loss = settings.train.z_loss});
}

Plan with_microbatches(Plan plan, int64_t wanted) {
  plan.microbatches = static_cast<int>(wanted);
  plan.microbatches = usable_microbatches(plan.schedule_request());
  return plan;
}

PlannedModel compile(const PlanRequest& request, Plan plan, Graph graph) {
  if (checked_multiply(plan.microbatches, request.architecture.layers) > most_calls) {
    refuse(
        "a step of {} microbatches through {} layers is past the limit of {} in all; use more ranks, a smaller "
        "train.batch_size or a larger parallel.microbatch_size",
        plan.microbatches, request.architecture.layers, most_calls);
  }
  plan.mesh.indices = order_by_node(request.resources.nodes);
  return {plan, lower(std::move(graph), plan, optimizer_of(request).get())};
}

double predict(const PlanRequest& request, const Cluster& rates, PlannedModel& model) {
  const Simulation simulation = simulate(model.step(), rates, request.resources.nodes);
  const auto busiest =
      std::ranges::max_element(simulation.distinct, {}, [](const RankTimes& rank) { return rank.busy.compute; });
  const BusySeconds& busy = busiest->busy;
  model.time = {busy.compute, busy.collectives, busy.messages, busy.to_device + busy.to_host + busy.host_kernels};
  model.rates = rates;
  return model.step_seconds = simulation.step_seconds;
}

}  // namespace tessera::planner
