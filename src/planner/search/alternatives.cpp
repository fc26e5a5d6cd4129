#include "alternatives.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace tessera::planner {
namespace {

constexpr size_t most_on_same_mesh = 3, most_on_other_meshes = 5;

struct Rival {
  const Candidate* candidate;
  Alternative figures;
  bool fits;
};

std::string why_slower(const Estimate& loser, const Estimate& winner, double ratio) {
  if (ratio < 1.005) return "about as fast";
  constexpr std::array<std::pair<double Estimate::*, const char*>, 7> parts = {{
      {&Estimate::kernels, "more kernel time on the busiest rank"},
      {&Estimate::recomputation, "more is recomputed"},
      {&Estimate::conversions, "more communication within layers"},
      {&Estimate::messages, "more messages between stages"},
      {&Estimate::idle, "the pipeline idles longer"},
      {&Estimate::reductions, "gathering weights and reducing gradients takes longer"},
      {&Estimate::offload, "more state goes to the host"},
  }};
  const auto excess = [&](const auto& part) { return loser.*part.first - winner.*part.first; };
  const auto worst = std::ranges::max(parts, {}, excess);
  return fmt::format("{:.0f}% slower: {}", std::max(100 * (ratio - 1), 1.0),
                     excess(worst) > 0 ? worst.second : "it waits longer in simulation");
}

std::string memory_of(const Candidate& candidate) {
  const PlacementOptions& options = candidate.placement;
  std::string words = options.policy;
  if (options.policy == "static") {
    words = options.shard_param_frac + options.offload_optim_frac == 0
                ? "in place"
                : fmt::format("static {:g}/{:g}/{:g}", options.shard_param_frac, options.offload_optim_frac,
                              options.offload_param_frac);
  }
  return candidate.estimate.recomputation > 0 ? words + ", recompute" : words;
}

}  // namespace

std::string sharding_of(const PlanRequest& request, const Candidate& candidate) {
  if (request.settings.parallel.random_strategies) return "random";
  return candidate.model->solved ? "solver" : "megatron";
}

std::vector<Alternative> list_alternatives(const PlanRequest& request, const Budget& budget, const Trial& winner,
                                           std::span<const Trial> trials, std::span<const Candidate> candidates) {
  const Candidate& best = *winner.candidate;
  const double best_seconds = winner.seconds.value_or(0);
  std::vector<Rival> rivals;
  for (const Candidate& candidate : candidates) {
    const Estimate& estimate = candidate.estimate;
    const Plan& config = *candidate.config;
    Rival rival{
        &candidate,
        {.mesh = config.mesh,
         .schedule = config.schedule,
         .sharding = sharding_of(request, candidate) + (candidate.model->whole_sequence ? ", whole sequence" : ""),
         .virtual_stages = static_cast<int>(candidate.cuts->starts.size()) / config.mesh.pipeline,
         .microbatch_size = candidate.microbatch_size,
         .step_seconds = estimate.seconds() / best.estimate.seconds() * best_seconds,
         .device_bytes = static_cast<int64_t>(std::min(estimate.device_bytes, 1e18)),
         .memory = memory_of(candidate)},
        budget.fullness(estimate.device_bytes, estimate.host_bytes) <= 1.001};
    if (const auto trial = std::ranges::find(trials, &candidate, &Trial::candidate); trial != trials.end()) {
      rival.figures.step_seconds = trial->seconds.value_or(rival.figures.step_seconds);
      rival.figures.device_bytes = trial->device_bytes;
      rival.fits = rival.figures.simulated = trial->seconds.has_value();
    } else if (rival.fits && rival.figures.step_seconds < best_seconds) {
      continue;  // Similar candidates ran slower than estimated, so this estimate is not to be trusted.
    }
    if (&candidate != &best) rivals.push_back(std::move(rival));
  }
  std::ranges::stable_sort(rivals, {}, [](const Rival& rival) {
    return std::pair(rival.fits ? 0 : rival.figures.device_bytes, rival.figures.step_seconds);
  });

  const auto kind_of = [](const Candidate& candidate) {
    return std::tuple(candidate.config, candidate.model.get(), memory_of(candidate));
  };
  const auto mesh_of = [](const Candidate& candidate) {
    return std::pair(candidate.config->mesh.data(), candidate.config->mesh.tensor());
  };
  std::set kinds = {kind_of(best)};
  std::set meshes = {mesh_of(best)};
  std::vector<Alternative> list;
  for (Rival& rival : rivals) {
    const Candidate& candidate = *rival.candidate;
    const bool listed = mesh_of(candidate) == mesh_of(best)
                            ? kinds.size() <= most_on_same_mesh && kinds.insert(kind_of(candidate)).second
                            : meshes.size() <= most_on_other_meshes && meshes.insert(mesh_of(candidate)).second;
    if (!listed) continue;
    rival.figures.reason =
        rival.fits ? why_slower(candidate.estimate, best.estimate, rival.figures.step_seconds / best_seconds)
                   : "does not fit";
    list.push_back(std::move(rival.figures));
  }
  return list;
}

}  // namespace tessera::planner
