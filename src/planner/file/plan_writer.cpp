#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "../cost/op_profile.hpp"
#include "plan_file.hpp"
#include "tessera/deck/keys.hpp"
#include "tessera/graph/differentiate.hpp"
#include "tessera/machine/cluster_file.hpp"
#include "tessera/machine/kernel_time.hpp"
#include "tessera/pipeline/stages.hpp"
#include "tessera/program/loop.hpp"

namespace tessera::planner {
namespace {

using Json = nlohmann::ordered_json;

// Rounded, so that a figure in another unit is the same figure.
Json json_of(const Cluster& cluster) {
  Json figures = Json::object();
  for (const auto& [name, value] : sustained_figures(cluster)) figures[name] = std::stod(fmt::format("{:.9g}", value));
  return figures;
}

Json json_of(const Mesh& mesh) {
  return {{"pipeline", mesh.pipeline},
          {"data", mesh.data()},
          {"tensor", mesh.tensor()},
          {"context", mesh.context()},
          {"expert", mesh.expert()}};
}

Json json_of(const MemoryCost& a, const MemoryCost& b = {}) {
  return {{"activation", a.activation + b.activation},
          {"parameter", a.parameter + b.parameter},
          {"temp", a.temp + b.temp},
          {"buffer", a.buffer + b.buffer}};
}

Json json_of(const std::optional<double>& figure) { return figure ? Json(*figure) : Json(); }

Json ops_of(const PlannedModel& model) {
  const Graph& graph = model.compiled.graph;
  ProfileContext context{graph, model.plan.mesh, model.plan.target, needs_gradients(graph)};
  // A layer's figures do not depend on whether anything before it is trained.
  for (const Feed& feed : graph.feeds) context.trained[feed.tensor] = feed.model_input;
  for (const Node& node : graph.nodes) context.trained[node.outputs.front()] = true;
  const auto seconds_of = [&](const PassProfile& pass) {
    double seconds = 0;
    for (const Kernel& kernel : pass.kernels) seconds += kernel_seconds(kernel, model.rates.device);
    return seconds;
  };
  const auto both = [](double forward, double backward) {
    return Json{{"fwd", forward}, {"bwd", backward}, {"total", forward + backward}};
  };
  Json ops = Json::array();
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    const Strategy& strategy = model.plan.strategies[index];
    const auto [forward, backward, kept] = profile_op(context, node, strategy);
    Json saved = Json::array();
    for (const SavedTensor& tensor : kept) {
      saved.push_back({{"name", graph.full_name(tensor.tensor) + (tensor.gradient ? ".gradient" : "")},
                       {"shape", tensor.shard.shape},
                       {"bytes", tensor.shard.bytes()}});
    }
    ops.push_back({{"name", graph.full_name(node.outputs.front())},
                   {"type", node.op->type()},
                   {"rule", node.op->rule()},
                   {"strategy", strategy.name(model.plan.mesh)},
                   {"saved", std::move(saved)},
                   {"compute", both(forward.operations, backward.operations)},
                   {"memory",
                    {{"fwd", json_of(forward.memory)},
                     {"bwd", json_of(backward.memory)},
                     {"total", json_of(forward.memory, backward.memory)}}},
                   {"seconds", both(seconds_of(forward), seconds_of(backward))}});
  }
  return ops;
}

Json stages_of(const Graph& graph, const Plan& plan) {
  std::map<TensorId, std::vector<std::string>> stored;
  for (const Parameter& parameter : graph.parameters) {
    for (const Piece& piece : parameter.pieces) stored[parameter.tensor].push_back(piece.name);
  }
  const auto names = [&](const std::vector<TensorId>& tensors) {
    Json list = Json::array();
    for (const TensorId tensor : tensors) {
      for (const std::string& name : stored.try_emplace(tensor, 1, graph.full_name(tensor)).first->second)
        list.push_back(name);
    }
    return list;
  };
  const Stages policy = stage_policy(graph, plan.stage_starts);
  Json stages = Json::array();
  for (const Stage& stage : policy.stages) {
    const auto first = graph.sections.begin();
    stages.push_back({{"sections", std::vector(first + stage.sections.begin, first + stage.sections.end)},
                      {"parameters", names(stage.parameters)},
                      {"buffers", names(stage.buffers)},
                      {"inputs", names(stage.inputs)},
                      {"outputs", names(stage.outputs)},
                      {"shared", Json::array()}});
  }
  for (const SharedParameter& shared : policy.shared) {
    for (const int stage : shared.stages) {
      stages[stage]["shared"].push_back({{"parameters", names({shared.tensor})}, {"stages", shared.stages}});
    }
  }
  return stages;
}

// Of the rank that needs most in this pool.
Json memory_of(const PlannedModel& model, Pool pool) {
  const auto arena = pool == Pool::device ? &StateLayout::device_bytes : &StateLayout::host_bytes;
  const std::vector<StateLayout>& states = model.compiled.states;
  const auto fullest = std::ranges::max_element(states, {}, arena);
  const MemoryUse& use = fullest->at_peak.at(static_cast<size_t>(pool));
  return {{"weights", use.weights},
          {"gradients", use.gradients},
          {"optimizer", use.optimizer},
          {"activations", use.activations},
          {"scratch", use.scratch},
          {"data", use.data},
          {"gaps", (*fullest).*arena - use.total()}};
}

// What the first rank launches in one step.
Json kernels_of(const JobProgram& job) {
  const Program& program = job.programs.at(job.program_of_rank.at(0));
  struct Count {
    int64_t launches = 0;
    double bytes = 0;
  };
  std::map<std::string_view, Count> counts;
  const auto add = [&](const Kernel& kernel, int64_t times) {
    counts[name_of(kernel)].launches += times;
    counts[name_of(kernel)].bytes += static_cast<double>(times) * traffic_bytes(kernel);
  };
  std::vector<int64_t> calls(program.routines.size());
  for (int index = 0; index < std::ssize(program.instructions); ++index) {
    const auto& operation = program.instructions[index].operation;
    if (const auto* call = std::get_if<Call>(&operation)) calls[call->routine] += program.loop.turns_of(index);
    if (const auto* launch = std::get_if<Launch>(&operation)) add(launch->kernel(), program.loop.turns_of(index));
  }
  for (size_t routine = 0; routine < calls.size(); ++routine) {
    for (const Kernel& kernel : program.routines[routine].kernels) add(kernel, calls[routine]);
  }
  Json table = Json::object();
  for (const auto& [name, count] : counts) {
    if (count.launches > 0) table[std::string(name)] = {{"launches", count.launches}, {"bytes", count.bytes}};
  }
  return table;
}

Json alternatives_of(const PlannedModel& model) {
  Json list = Json::array();
  for (const Alternative& other : model.alternatives) {
    list.push_back({{"mesh", json_of(other.mesh)},
                    {"schedule", other.schedule},
                    {"virtual_stages", other.virtual_stages},
                    {"sharding", other.sharding},
                    {"microbatch_size", other.microbatch_size},
                    {"memory", other.memory},
                    {"step_seconds", other.step_seconds},
                    {"device_bytes", other.device_bytes},
                    {"simulated", other.simulated},
                    {"reason", other.reason}});
  }
  return list;
}

struct Saves {
  double milestones = 0, all = 0;
};

// Those by time, by steps and at the end. The best step's depend on the run.
Saves saves_of(const CheckpointSettings& policy, int64_t steps, double step_seconds) {
  const auto before_last = static_cast<double>(std::max<int64_t>(steps - 1, 0));
  const auto times = [&](double period) { return period > 0 ? std::floor(before_last / period) : 0; };
  const double milestones = times(static_cast<double>(policy.keep_every));
  return {milestones, std::min(1 + times(static_cast<double>(policy.every_steps)) + milestones +
                                   times(policy.every_seconds / step_seconds),
                               before_last + 1)};
}

// The most that exist at once: an old one is deleted only after the new one is complete.
std::optional<double> checkpoints_on_disk(const CheckpointSettings& policy, std::optional<int64_t> steps,
                                          double step_seconds) {
  const auto kept = static_cast<double>(policy.keep + 1 + (policy.keep_best ? 1 : 0));
  if (!steps) return policy.keep > 0 && policy.keep_every == 0 ? std::optional(kept) : std::nullopt;
  const auto [milestones, regular] = saves_of(policy, *steps, step_seconds);
  const double saves =
      std::min(regular + (policy.keep_best ? kept : 0), static_cast<double>(std::max<int64_t>(*steps, 1)));
  return policy.keep == 0 ? saves : std::min(saves, kept + milestones);
}

Json totals_of(const PlanRequest& request, const PlannedModel& model) {
  const std::vector<int>& nodes = request.resources.nodes;
  const auto node_count = static_cast<double>(std::set(nodes.begin(), nodes.end()).size());
  const int64_t bytes = checkpoint_bytes(model.compiled.graph, request.settings.optimizer);
  const int64_t base = base_bytes(model.compiled.graph);
  const Cost cost = model.compiled.graph.cost();
  const double operations = (cost.forward + cost.backward) * static_cast<double>(request.settings.train.batch_size) /
                            static_cast<double>(model.plan.microbatch_size * model.plan.mesh.data());
  const int64_t snapshot = snapshot_bytes(request, model);
  const bool background =
      request.settings.checkpoint.background.value_or(true) && snapshot <= room_for_snapshot(request, model);
  const auto on_disk = checkpoints_on_disk(request.settings.checkpoint, request.steps, model.step_seconds);
  const auto saving = [&](int64_t size) { return save_seconds(model.rates, size, static_cast<int>(node_count)); };
  const int64_t steps = request.steps.value_or(0);
  const double saves =
      saves_of(request.settings.checkpoint, steps, model.step_seconds).all * saving(bytes) + saving(base);
  const double total = static_cast<double>(steps) * model.step_seconds + saves;
  const auto for_run = [&](double figure) { return json_of(request.steps ? std::optional(figure) : std::nullopt); };
  return {{"mfu", operations / model.step_seconds / request.resources.ranks() / peak_rate(model)},
          {"nodes", static_cast<int64_t>(node_count)},
          {"steps", request.steps ? Json(*request.steps) : Json()},
          {"total_seconds", for_run(total)},
          {"save_seconds", for_run(saves)},
          {"node_hours", for_run(total * node_count / 3600)},
          {"checkpoint_bytes", bytes},
          {"snapshot_bytes", background ? snapshot : 0},
          {"base_bytes", base},
          {"peak_disk_bytes",
           on_disk ? Json(std::llround(std::min(*on_disk * static_cast<double>(bytes), 9e18)) + base) : Json()}};
}

Json json_of(const PlacementOptions& options) {
  return {{"policy", options.policy},
          {"shard_param_frac", options.shard_param_frac},
          {"offload_optim_frac", options.offload_optim_frac},
          {"offload_param_frac", options.offload_param_frac},
          {"prefer_whole_copies", options.prefer_whole_copies},
          {"reduce_gradients", std::ranges::find(reduce_names, options.reduce_gradients, &ReduceName::second)->first},
          {"max_prefetch", options.max_prefetch},
          {"device_limit", options.device_bytes}};
}

}  // namespace

// Keys at their default are left out, so that a later version's new keys do not outdate a stored plan.
Json inputs_of(const PlanRequest& request) {
  const Settings& settings = request.settings;
  Json inputs = {{"ranks", request.resources.ranks()},
                 {"device", name_of(request.resources.target.kind)},
                 {"precision", name_of(settings.run.fp8 ? DType::e4m3 : base_plan(request).compute)},
                 {"batch_size", settings.train.batch_size},
                 {"sequence_length", settings.data.sequence_length}};
  // The stored plan was sized for so much optimizer state.
  if (settings.optimizer.kind == OptimizerKind::sgd) inputs["momentum"] = settings.optimizer.momentum != 0;
  if (settings.optimizer.kind == OptimizerKind::muon) inputs["optimizer.type"] = "muon";
  if (settings.run.fp8 == Fp8Scaling::tensor) inputs["run.fp8_scaling"] = "tensor";
  for (const auto& [key, value] : request.model.keys) {
    const bool matters = key.starts_with("parallel.") || key.starts_with("memory.") || key == "model.freeze" ||
                         (key.starts_with("lora.") && settings.lora.rank > 0) || key == "train.objective";
    if (matters && value != find_key(key)->fallback) inputs[key] = value;
  }
  if (settings.data.packing == Packing::packed) inputs["data.packing"] = "packed";
  if (!settings.data.axes.loss_weights.empty()) inputs["data.loss_weights"] = true;
  if (request.model.sample_group > 0) inputs["model.norm_group"] = request.model.sample_group;
  if (settings.train.z_loss > 0) inputs["train.z_loss"] = true;
  // The cluster file's figures are stored in place of its path.
  if (request.resources.cluster) inputs["parallel.cluster"] = json_of(*request.resources.cluster);
  return inputs;
}

Json model_of(const PlanRequest& request) {
  Json keys = Json::object();
  for (const auto& [key, value] : request.model.keys) {
    const Key* known = find_key(key);  // The order of a network's layers is no key.
    if (known == nullptr || known->role == KeyRole::architecture) keys[key] = value;
  }
  return keys;
}

std::string write_plan(const PlanRequest& request, const PlannedModel& model) {
  const Plan& plan = model.plan;
  const CompiledModel& compiled = model.compiled;
  const StateShares shares = shares_of(compiled);
  Json recomputed = Json::array(), joined = Json::array(), selective = Json::array();
  for (const auto& [section, kind] : plan.recomputed) {
    (kind == Recomputation::selective ? selective : recomputed).push_back(compiled.graph.sections[section]);
    if (kind == Recomputation::joined) joined.push_back(compiled.graph.sections[section]);
  }
  const char* unmeasured = request.resources.cluster ? "cluster file" : "typical";
  Json document = {{"format_version", plan_format_version},
                   {"made_for", inputs_of(request)},
                   {"model", model_of(request)},
                   {"mesh", json_of(plan.mesh)},
                   {"sharding", model.sharding},
                   {"sequence_parallel", splits_sequence(plan)},
                   {"tensor_chunks", plan.tensor_chunks},
                   {"schedule", plan.schedule},
                   {"virtual_stages", std::ssize(plan.stage_starts) / plan.mesh.pipeline},
                   {"microbatch_size", plan.microbatch_size},
                   {"microbatches", plan.microbatches},
                   {"repeats_key_heads", plan.repeats_key_heads},
                   {"may_loop", plan.least_looped_microbatches < INT32_MAX},
                   {"loop_turns", turns_of(model.step())},
                   {"recompute", recompute_word(plan, compiled.graph)},
                   {"recomputed", std::move(recomputed)},
                   {"joined", std::move(joined)},
                   {"selective", std::move(selective)},
                   {"chunk_size", compiled.chunk_layout.chunk_bytes},
                   {"placement", json_of(plan.placement)},
                   {"state",
                    {{"chunks", compiled.chunk_layout.chunks.size()},
                     {"sharded_weights", shares.sharded_weights},
                     {"offloaded_optimizer", shares.offloaded_optimizer},
                     {"offloaded_weights", shares.offloaded_weights}}},
                   {"parameters", compiled.graph.parameter_count()},
                   {"device_bytes", compiled.device_bytes},
                   {"host_bytes", compiled.host_bytes},
                   {"library_bytes", model.library_bytes},
                   {"offload_bytes_per_step", compiled.offload_bytes},
                   {"memory", {{"device", memory_of(model, Pool::device)}, {"host", memory_of(model, Pool::host)}}},
                   {"kernels", kernels_of(compiled.step())},
                   {"step_seconds", model.step_seconds},
                   {"busy_seconds",
                    {{"compute", model.time.compute},
                     {"collectives", model.time.collectives},
                     {"messages", model.time.messages},
                     {"offload", model.time.offload}}},
                   {"rates", model.measured ? "measured" : unmeasured}};
  document.update(totals_of(request, model));
  document["search_complete"] = model.search_complete;
  if (!model.avoided_paths.empty()) document["avoided_paths"] = model.avoided_paths;
  if (!model.checked_on.empty()) document["checked_on"] = model.checked_on;
  document["alternatives"] = alternatives_of(model);
  document["stages"] = stages_of(compiled.graph, plan);
  // One line for each op. Indented, a large model's ops would take megabytes in every checkpoint.
  const auto print = [](const Json& value, int indent) {
    return value.dump(indent, ' ', false, Json::error_handler_t::replace);
  };
  std::vector<std::string> ops;
  for (const Json& op : ops_of(model)) ops.push_back(print(op, -1));
  const std::string head = print(document, 1);
  return fmt::format("{},\n \"ops\": [\n  {}\n ]\n}}\n", head.substr(0, head.rfind('\n')), fmt::join(ops, ",\n  "));
}

}  // namespace tessera::planner
