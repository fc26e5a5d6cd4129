#include "parallel_configs.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "../tuning.hpp"
#include "tessera/core/error.hpp"
#include "tessera/pipeline/stages.hpp"

namespace tessera::planner {
namespace {

// Unless the deck asks for it, samples are split only if they are large or too few, and only into large parts.
std::vector<int> context_sizes(const PlanRequest& request, const GraphOutline& outline, int ranks) {
  const ParallelSettings& parallel = request.settings.parallel;
  if (parallel.context) return {*parallel.context};
  const int64_t ample = device_defaults(request.resources.target.kind).microbatch_tokens;
  std::vector<int> sizes = {1};
  const bool wanted = 2 * outline.tokens >= ample || request.settings.train.batch_size < ranks;
  if (!wanted || (parallel.pipeline && parallel.data && parallel.tensor)) return sizes;
  for (int size = 2; size <= ranks && outline.tokens / size >= ample / tuning::smallest_parts_in_microbatch; ++size) {
    if (ranks % size == 0 && divides_sample(request, size)) sizes.push_back(size);
  }
  return sizes;
}

// The sizes of a mesh's axes, before experts are dealt out.
struct MeshFactors {
  int pipeline, data, context, tensor;
};

// Most data ranks first, then fewest context ranks, then fewest pipeline ranks.
std::vector<MeshFactors> meshes_allowed(const PlanRequest& request, const GraphOutline& outline, int ranks) {
  const ParallelSettings& parallel = request.settings.parallel;
  const std::vector<int> contexts = context_sizes(request, outline, ranks);
  std::vector<MeshFactors> meshes;
  for (int data = ranks; data >= 1; --data) {
    for (const int context : contexts) {
      for (int pipeline = 1; ranks % data == 0 && pipeline <= ranks / data / context; ++pipeline) {
        const int tensor = ranks / data / context / pipeline;
        if (pipeline * data * context * tensor == ranks && parallel.pipeline.value_or(pipeline) == pipeline &&
            parallel.data.value_or(data) == data && parallel.tensor.value_or(tensor) == tensor) {
          meshes.push_back({pipeline, data, context, tensor});
        }
      }
    }
  }
  if (!meshes.empty()) return meshes;
  std::vector<std::string> pins;
  int64_t product = 1;
  for (const auto& [key, pin] :
       {std::pair("parallel.pipeline", parallel.pipeline), std::pair("parallel.data", parallel.data),
        std::pair("parallel.context", parallel.context), std::pair("parallel.tensor", parallel.tensor)}) {
    if (pin) pins.push_back(fmt::format("{} = {} ({})", key, *pin, request.deck.origin(key)));
    product *= pin.value_or(1);
  }
  refuse("{}, but the job has {} rank(s); start {}{}, or set {} to auto", fmt::join(pins, " and "), ranks,
         !parallel.pipeline || !parallel.data || !parallel.tensor ? "a multiple of " : "", product,
         pins.size() > 1 ? "one of them" : "it");
}

// Dealing out experts gathers every token on each of those ranks, which only pays within a node.
std::vector<Mesh> with_experts(const PlanRequest& request, const std::vector<MeshFactors>& meshes, int node_ranks) {
  const int64_t experts = request.model.experts;
  const std::optional<int> pin = experts > 0 ? request.settings.parallel.expert : 1;
  if (pin && experts % *pin != 0)
    refuse("{}: parallel.expert is {}, but must divide model.experts ({})", request.deck.origin("parallel.expert"),
           *pin, experts);
  std::vector<Mesh> dealt;
  int ranks = 0;
  for (const auto& [pipeline, data, context, tensor] : meshes) {
    const Mesh mesh(pipeline, data, tensor);
    ranks = mesh.ranks() * context;
    int most = std::max(node_ranks / (context * tensor), 1);
    while (data % most != 0 || experts % most != 0) --most;
    if (!pin && most > 1) dealt.push_back(mesh.sharing_samples(context));
    if (const std::optional<Mesh> own = mesh.dealing(pin.value_or(most)))
      dealt.push_back(own->sharing_samples(context));
  }
  if (!dealt.empty()) return dealt;
  refuse(
      "{}: parallel.expert is {}, but must divide the data ranks, or be the tensor ranks times such a divisor. On {} "
      "rank(s), this deck "
      "allows no such mesh",
      request.deck.origin("parallel.expert"), pin.value_or(1), ranks);
}

std::string split_group_objection(const PlanRequest& request, const Plan& plan) {
  return fmt::format(
      "{}: parallel.microbatch_size is {}, but batch norm takes its statistics over {} samples, which {} data rank(s) "
      "must hold at once; raise it to {}, or set a smaller model.norm_group",
      request.deck.origin("parallel.microbatch_size"), request.settings.parallel.microbatch_size.value_or(0),
      plan.sample_group, plan.mesh.data(), least_microbatch_size(plan));
}

void check_stages(const PlanRequest& request, const Plan& plan, int sections) {
  if (request.model.sample_group > 0 && repeats_stages(plan.schedule_request())) {
    refuse("{}: schedule {} has each stage on two ranks, but batch norm's running statistics need one; choose another",
           request.deck.origin("parallel.schedule"), plan.schedule);
  }
  const std::vector<int64_t>& layers = request.settings.parallel.stage_layers;
  const int stages = stage_count(plan.schedule_request());
  if (!layers.empty() && std::ssize(layers) != stages) {
    refuse(
        "{}: parallel.stage_layers has {} number(s), but {} on {} pipeline rank(s) has {} stage(s); give one for each",
        request.deck.origin("parallel.stage_layers"), layers.size(), plan.schedule, plan.mesh.pipeline, stages);
  }
  require_sections(sections, stages);
}

}  // namespace

GraphOutline::GraphOutline(const PlanRequest& request) {
  Plan plan = base_plan(request);
  plan.microbatch_size = 1;
  const Graph graph = graph_for(request, plan);
  sections = static_cast<int>(graph.sections.size());
  nodes = std::ssize(graph.nodes);
  for (const Node& node : graph.nodes) {
    for (const auto& [factor, extent] : node.rule.extents(graph.types(node.inputs), graph.types(node.outputs), "")) {
      if (factor != FactorRule::sample) extents.insert(extent);
    }
  }
  for (const Feed& feed : graph.feeds) {
    const TensorType row = graph.row_type(feed.tensor);
    if (row.dtype == DType::i32 || feed.model_input)
      tokens = std::max(tokens, ceil_divide(row.elements(), row.dtype == DType::i32 ? 1 : tuning::numbers_as_a_token));
  }
  useful_samples = std::max<int64_t>(device_defaults(plan.target.kind).microbatch_tokens / tokens, 1);
}

std::vector<Plan> list_parallel_configs(const PlanRequest& request, const GraphOutline& outline, int ranks,
                                        bool plainest) {
  const ParallelSettings& parallel = request.settings.parallel;
  Plan plan = base_plan(request);
  std::vector<Plan> configs;
  // If all are refused, the reason for a mesh with several pipeline ranks is the most useful one.
  std::string objection;
  bool about_pipeline = false;
  std::set<int> pipelines;
  for (const Mesh& mesh : with_experts(request, meshes_allowed(request, outline, ranks), plan.cluster.node_devices)) {
    plan.mesh = mesh;
    pipelines.insert(mesh.pipeline);
    const bool must_divide = !parallel.random_strategies && !uses_solver(parallel);
    if (const auto uneven = must_divide ? request.model.tensor_objection(mesh.tensor()) : std::nullopt) {
      if (objection.empty()) objection = fmt::format("{}: {}", request.deck.origin("parallel.tensor"), *uneven);
      continue;
    }
    if (parallel.microbatch_size && *parallel.microbatch_size < least_microbatch_size(plan)) {
      if (objection.empty()) objection = split_group_objection(request, plan);
      continue;
    }
    if (mesh.pipeline > outline.sections && (about_pipeline || !configs.empty())) continue;
    const int most_stages = std::min(tuning::most_virtual_stages, outline.sections / mesh.pipeline);
    for (const ScheduleRequest& schedule :
         schedule_candidates(mesh.pipeline, parallel.schedule, parallel.virtual_stages, most_stages)) {
      // Several stages on one rank are an answer to a lack of memory, and not what a deck means by its stages.
      const bool asks_for_stages = !parallel.stage_layers.empty() && !parallel.schedule && !parallel.virtual_stages;
      if (asks_for_stages && mesh.pipeline == 1 && schedule.virtual_stages > 1) continue;
      plan.schedule = schedule.name;
      plan.virtual_stages = schedule.virtual_stages;
      plan.microbatches = schedule.microbatches;
      try {
        check_stages(request, plan, outline.sections);
        configs.push_back(plan);
        if (plainest) break;
      } catch (const Error& error) {
        if (!objection.empty() && (about_pipeline || mesh.pipeline == 1)) continue;
        objection = error.what();
        about_pipeline = mesh.pipeline > 1;
      }
    }
  }
  // A tensor axis that divides no factor only repeats work, which those ranks would share as data ranks.
  const auto idle = [&](const Plan& config) {
    return std::ranges::none_of(outline.extents, [&](int64_t extent) { return extent % config.mesh.tensor() == 0; });
  };
  if (!parallel.data && !std::ranges::all_of(configs, idle)) std::erase_if(configs, idle);
  if (!configs.empty()) return configs;
  refuse("{}{}", objection,
         about_pipeline && pipelines.size() > 1
             ? fmt::format(". In this job parallel.pipeline can be {}", fmt::join(pipelines, ", "))
             : "");
}

std::vector<Plan> list_parallel_configs(const PlanRequest& request) {
  return list_parallel_configs(request, GraphOutline(request), request.resources.ranks(), false);
}

}  // namespace tessera::planner
