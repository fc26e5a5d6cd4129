#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <set>

#include "../parts.hpp"
#include "tessera/core/error.hpp"
#include "tessera/pipeline/stages.hpp"

namespace tessera::planner {
namespace {

// Each node's ranks sit side by side, so a tensor axis stays within the nodes if it divides this.
int common_node_size(const std::vector<int>& nodes) {
  std::map<int, int> sizes;
  for (const int node : nodes) ++sizes[node];
  int divisor = 0;
  for (const auto& [node, size] : sizes) divisor = std::gcd(divisor, size);
  return divisor;
}

// Most data ranks first, then fewest pipeline ranks.
std::vector<Mesh> meshes_allowed(const PlanRequest& request) {
  const ParallelSettings& parallel = request.settings.parallel;
  const int ranks = request.resources.ranks();
  std::vector<Mesh> meshes;
  for (int data = ranks; data >= 1; --data) {
    for (int pipeline = 1; ranks % data == 0 && pipeline <= ranks / data; ++pipeline) {
      const Mesh mesh{pipeline, data, ranks / data / pipeline};
      if (mesh.ranks() == ranks && parallel.pipeline.value_or(pipeline) == pipeline &&
          parallel.data.value_or(data) == data && parallel.tensor.value_or(mesh.tensor()) == mesh.tensor()) {
        meshes.push_back(mesh);
      }
    }
  }
  if (!meshes.empty()) return meshes;
  std::vector<std::string> pins;
  int64_t product = 1;
  for (const auto& [key, pin] :
       {std::pair("parallel.pipeline", parallel.pipeline), std::pair("parallel.data", parallel.data),
        std::pair("parallel.tensor", parallel.tensor)}) {
    if (pin) pins.push_back(fmt::format("{} = {} ({})", key, *pin, request.deck.origin(key)));
    product *= pin.value_or(1);
  }
  refuse("{}, but the job has {} rank(s); start {}{}, or set {} to auto", fmt::join(pins, " and "), ranks,
         pins.size() < 3 ? "a multiple of " : "", product, pins.size() > 1 ? "one of them" : "it");
}

// A size that the tensor axis splits, and which other values of it the rest of the model allows.
struct SplitSize {
  const char* key;
  int64_t size;
  std::function<bool(int64_t)> allows = [](int64_t) { return true; };
};

std::vector<SplitSize> split_sizes(const PlanRequest& request) {
  const Architecture& sizes = request.architecture;
  std::vector<SplitSize> split;
  if (sizes.family == Family::network) return split;  // A layer that does not divide stays whole.
  if (sizes.kv_heads < sizes.heads) {
    split.push_back({"model.kv_heads", sizes.kv_heads, [&](int64_t count) { return sizes.heads % count == 0; }});
  } else {
    const int64_t pair = sizes.family == Family::llama ? 2 : 1;  // RoPE turns pairs.
    split.push_back(
        {"model.heads", sizes.heads, [&, pair](int64_t count) { return sizes.width % (pair * count) == 0; }});
  }
  split.push_back({"model.ffn_width", sizes.ffn_width});
  if (request.settings.parallel.sequence_parallel.value_or(false))
    split.push_back({"data.sequence_length", request.settings.data.sequence_length});
  return split;
}

std::string sizes_that_split(const SplitSize& split, int64_t tensor, int64_t most) {
  std::vector<int64_t> nearest;
  int64_t below = split.size / tensor * tensor, above = below + tensor;
  while (below > 0 && !split.allows(below)) below -= tensor;
  while (above <= most && !split.allows(above)) above += tensor;
  if (below > 0) nearest.push_back(below);
  if (split.allows(above)) nearest.push_back(above);
  if (!nearest.empty()) return fmt::format("{} may be {}", split.key, fmt::join(nearest, " or "));
  return fmt::format("model.heads and model.kv_heads must be multiples of {}, with a model.width to match", tensor);
}

void check_tensor_axis(const PlanRequest& request, int tensor) {
  const std::vector<SplitSize> sizes = split_sizes(request);
  for (const SplitSize& split : sizes) {
    if (split.size % tensor == 0) continue;
    std::vector<int64_t> ranks;
    for (int64_t count = 1; count <= sizes.front().size; ++count) {
      if (std::ranges::all_of(sizes, [&](const SplitSize& any) { return any.size % count == 0; }))
        ranks.push_back(count);
    }
    refuse(
        "{}: {} = {} cannot be split over parallel.tensor = {}. With this model, parallel.tensor may be {}, on a "
        "multiple of that many ranks; with parallel.tensor = {}, {}{}",
        request.deck.origin("parallel.tensor"), split.key, split.size, tensor, fmt::join(ranks, ", "), tensor,
        sizes_that_split(split, tensor, request.architecture.width),
        std::string_view(split.key).starts_with("data.") ? ", or parallel.sequence_parallel may be false" : "");
  }
}

void check_stages(const PlanRequest& request, const Plan& plan) {
  const std::vector<int64_t>& layers = request.settings.parallel.stage_layers;
  usable_microbatches(plan.schedule_request());
  const int stages = stage_count(plan.schedule_request());
  if (!layers.empty() && std::ssize(layers) != stages) {
    refuse(
        "{}: parallel.stage_layers has {} number(s), but {} on {} pipeline rank(s) has {} stage(s); give one for each",
        request.deck.origin("parallel.stage_layers"), layers.size(), plan.schedule, plan.mesh.pipeline, stages);
  }
  require_sections(request.architecture.layers + 2, stages);
}

bool splits_evenly(const PlanRequest& request, int tensor) {
  return std::ranges::all_of(split_sizes(request), [&](const SplitSize& split) { return split.size % tensor == 0; });
}

// Each with its virtual stages, where the schedule takes any number. The simplest come first, and win ties.
std::vector<std::pair<std::string, std::optional<int>>> schedules_allowed(const ParallelSettings& parallel,
                                                                          int pipeline) {
  const std::optional<int>& pinned = parallel.virtual_stages;
  std::vector<std::string> names = {pinned > 1 ? "interleaved" : "1f1b"};
  if (pipeline > 1 && pinned.value_or(1) == 1) names.insert(names.end(), {"zb_h1", "chimera"});
  if (pipeline > 1 && !pinned) names.emplace_back("interleaved");
  if (pipeline > 1 && pinned.value_or(2) == 2) names.emplace_back("zb_v");
  if (pipeline > 1) names.emplace_back("fill_drain");  // GPipe hides slow messages best.
  if (parallel.schedule) names = {*parallel.schedule};
  std::vector<std::pair<std::string, std::optional<int>>> schedules;
  for (const std::string& name : names) {
    schedules.emplace_back(name, pinned);
    if (name != "interleaved" || pinned || pipeline == 1) continue;
    for (const int stages : {3, 4}) schedules.emplace_back(name, stages);
  }
  return schedules;
}

}  // namespace

std::vector<Plan> list_parallel_configs(const PlanRequest& request) {
  const ParallelSettings& parallel = request.settings.parallel;
  Plan plan = base_plan(request);
  plan.microbatches = 2;  // For now: a count that every schedule takes.
  std::vector<Plan> configs;
  // If all are refused, the reason for a mesh with several pipeline ranks is the most useful one.
  std::string objection;
  bool about_pipeline = false;
  std::set<int> pipelines;
  for (const Mesh& mesh : meshes_allowed(request)) {
    plan.mesh = mesh;
    pipelines.insert(mesh.pipeline);
    for (const auto& schedule : schedules_allowed(parallel, mesh.pipeline)) {
      std::tie(plan.schedule, plan.virtual_stages) = schedule;
      bool splits = false;
      try {
        if (!parallel.random_strategies && !uses_solver(parallel)) check_tensor_axis(request, mesh.tensor());
        splits = true;
        check_stages(request, plan);
        configs.push_back(plan);
      } catch (const Error& error) {
        if (!objection.empty() && (about_pipeline || !splits || mesh.pipeline == 1)) continue;
        objection = error.what();
        about_pipeline = splits && mesh.pipeline > 1;
      }
    }
  }
  // A tensor axis that neither lies within a node nor divides the heads is not worth pricing.
  const int node_size = common_node_size(request.resources.nodes);
  const auto impractical = [&](const Plan& config) {
    return !splits_evenly(request, config.mesh.tensor()) && node_size % config.mesh.tensor() != 0;
  };
  if (!std::ranges::all_of(configs, impractical)) std::erase_if(configs, impractical);
  if (!configs.empty()) return configs;
  refuse("{}{}", objection,
         about_pipeline && pipelines.size() > 1
             ? fmt::format(". In this job parallel.pipeline can be {}", fmt::join(pipelines, ", "))
             : "");
}

std::vector<std::string> mesh_warnings(const PlanRequest& request, const Plan& plan) {
  const ParallelSettings& parallel = request.settings.parallel;
  std::vector<std::string> warnings;
  const auto idle = [&](bool condition, const char* key, const char* axis) {
    if (condition)
      warnings.push_back(
          fmt::format("{0}: {1} gains nothing on one {2} rank; set parallel.{2}", request.deck.origin(key), key, axis));
  };
  idle(plan.mesh.pipeline == 1 && !parallel.pipeline && parallel.schedule, "parallel.schedule", "pipeline");
  idle(plan.mesh.pipeline == 1 && !parallel.pipeline && parallel.virtual_stages, "parallel.virtual_stages", "pipeline");
  idle(plan.mesh.tensor() == 1 && !parallel.tensor && parallel.sequence_parallel.value_or(false),
       "parallel.sequence_parallel", "tensor");
  if (const double share = request.settings.memory.shard_param_frac; plan.mesh.ranks() == 1 && share > 0 && share < 1) {
    warnings.push_back(fmt::format("{}: memory.shard_param_frac has no effect on one rank",
                                   request.deck.origin("memory.shard_param_frac")));
  }
  if (parallel.tensor && !parallel.random_strategies && !splits_evenly(request, plan.mesh.tensor())) {
    warnings.push_back(
        fmt::format("{}: parallel.tensor = {} does not divide the model's heads and features, so ranks may repeat work",
                    request.deck.origin("parallel.tensor"), plan.mesh.tensor()));
  }
  if (parallel.tensor && common_node_size(request.resources.nodes) % plan.mesh.tensor() != 0) {
    warnings.push_back(fmt::format(
        "groups of parallel.tensor = {} ranks reach across nodes, which is slow; let it divide a node's {} ranks",
        plan.mesh.tensor(), plan.cluster.node_devices));
  }
  return warnings;
}

}  // namespace tessera::planner
