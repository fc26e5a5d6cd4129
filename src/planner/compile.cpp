#include <algorithm>

#include "parts.hpp"
#include "tessera/analysis/forecast.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/core/units.hpp"

namespace tessera::planner {

DeviceDefaults device_defaults(DeviceKind kind) {
  if (kind == DeviceKind::cuda) return {65536, 1 * GiB, 1 * GiB, 1 * GiB};
  return {2048, 128 * MiB, 256 * MiB, 0};
}

int64_t library_allowance(const PlanRequest& request, const Plan& plan, bool any_sharding) {
  const DeviceKind kind = plan.target.kind;
  const Mesh& mesh = plan.mesh;
  const auto among = [&](int members) { return communicator_bytes(kind, members, false); };
  // Each set of axes has one, and one more gathers the weights.
  int64_t bytes = among(mesh.data());
  for (Axes axes = 1; axes <= mesh.wide_axes(); ++axes) {
    if ((axes & mesh.wide_axes()) == axes) bytes += among(mesh.size(axes));
  }
  if (mesh.pipeline > 1) {
    const bool spans_nodes = mesh.ranks() > plan.cluster.node_devices;
    // Two for the links, one for shared parameters and one for the step's totals.
    bytes += std::min(mesh.pipeline - 1, 2) * communicator_bytes(kind, spans_nodes ? INT32_MAX : mesh.pipeline, true) +
             among(2) + (mesh.wide_axes() != 0 ? among(mesh.ranks()) : 0);
  }
  const bool moves_matrices = request.training && request.settings.optimizer.kind == OptimizerKind::muon;
  if (any_sharding || moves_matrices || mesh.context() > 1)
    bytes += (std::min(mesh.size(all_axes), plan.cluster.node_devices) - 1) * all_to_all_peer_bytes(kind);
  return device_defaults(kind).library_bytes + bytes;
}

Plan base_plan(const PlanRequest& request) {
  const Resources& resources = request.resources;
  const Precision precision = request.settings.run.precision;
  const bool suits_bf16 = resources.target.kind == DeviceKind::cuda && request.model.suits_bf16;
  const bool bf16 = precision == Precision::automatic ? suits_bf16 : precision != Precision::fp32;
  Plan plan{.target = resources.target, .compute = bf16 ? DType::bf16 : DType::f32};
  plan.sample_group = request.training ? request.model.sample_group : 0;
  plan.tensor_chunks = request.settings.parallel.tensor_chunks;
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

GraphShape shape_for(const PlanRequest& request, const Plan& plan) {
  const Mesh& mesh = plan.mesh;
  return {.samples = plan.microbatch_size * mesh.data(),
          .compute = plan.compute,
          .logit_bytes = device_defaults(plan.target.kind).logit_bytes,
          .vocabulary_parts = request.settings.parallel.random_strategies ? mesh.size(all_axes) : mesh.tensor(),
          // A GPU's libraries take their sizes from the host, which does not wait to learn them.
          .sizes_from_data = plan.target.kind == DeviceKind::cpu,
          .context_parts = mesh.context(),
          .head_parts = plan.repeats_key_heads ? mesh.tensor() : 1};
}

bool divides_sample(const PlanRequest& request, int ranks) {
  return std::ranges::any_of(request.model.sample_sizes, [&](int64_t size) { return size % ranks == 0; });
}

Graph graph_for(const PlanRequest& request, const Plan& plan) {
  heartbeat();
  return request.model.build(shape_for(request, plan));
}

Plan with_microbatches(Plan plan, int64_t wanted) {
  plan.microbatches = static_cast<int>(wanted);
  plan.microbatches = usable_microbatches(plan.schedule_request());
  return plan;
}

Plan covering_batch(const Plan& plan, int64_t batch_size) {
  const int64_t rows = plan.microbatch_size * plan.mesh.data(), group = std::max<int64_t>(plan.sample_group, 1);
  return with_microbatches(plan, ceil_divide(batch_size, std::max<int64_t>(rows / group, 1) * group));
}

int64_t least_microbatch_size(const Plan& plan) {
  return std::max<int64_t>(ceil_divide(plan.sample_group, plan.mesh.data()), 1);
}

PlannedModel compile(const PlanRequest& request, Plan plan, Graph graph, Entries entries) {
  plan.mesh.indices = order_by_node(request.resources.nodes);
  return {plan, lower(std::move(graph), plan, optimizer_of(request).get(), entries)};
}

double predict(const PlanRequest& request, const Cluster& rates, PlannedModel& model) {
  const StepForecast forecast = forecast_step(model.step(), rates, request.resources.nodes);
  const BusySeconds& busy = forecast.busiest;
  model.time = {busy.compute, busy.collectives, busy.messages, busy.to_device + busy.to_host + busy.host_kernels};
  model.rates = rates;
  return model.step_seconds = forecast.step_seconds;
}

}  // namespace tessera::planner
