#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>

#include "../tuning.hpp"
#include "candidate.hpp"

namespace tessera::planner {
namespace {

std::string why_slower(const Estimate& loser, const Estimate& winner, double ratio) {
  if (ratio < 1) return "no more than 3% faster, and less simple";
  if (ratio < tuning::least_gain) return "about as fast";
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
  const PlacementOptions& options = candidate.recipe.placement;
  std::string words = options.policy;
  if (options.policy == "static") {
    words = options.shard_param_frac + options.offload_optim_frac == 0
                ? "in place"
                : fmt::format("static {:g}/{:g}/{:g}", options.shard_param_frac, options.offload_optim_frac,
                              options.offload_param_frac);
  }
  return std::ranges::max(candidate.amounts) > 0 ? words + ", recompute" : words;
}

std::string sharding_of(const Candidate& candidate) {
  constexpr std::array names = {"megatron", "megatron, whole sequence", "solver", "random"};
  return names.at(static_cast<size_t>(candidate.layout->model().sharder));
}

double seconds_of(const Candidate& candidate) { return candidate.seconds.value_or(candidate.estimate.seconds()); }

int64_t device_bytes_of(const Candidate& candidate) {
  const double least = std::ranges::max(candidate.estimate.ranks, {}, &Estimate::Rank::device_bytes).device_bytes;
  return candidate.device_bytes.value_or(static_cast<int64_t>(std::min(least, 1e18)));
}

}  // namespace

std::vector<Alternative> list_alternatives(const Candidate& winner, const std::deque<Candidate>& candidates) {
  const double best = seconds_of(winner);
  std::vector<const Candidate*> rivals;
  for (const Candidate& candidate : candidates) {
    // A search that ends at its limit leaves bounds that say nothing.
    const bool open = candidate.fits && !candidate.seconds && seconds_of(candidate) * tuning::simplicity_margin < best;
    if (&candidate != &winner && !open && (candidate.device_bytes || !candidate.estimate.guess))
      rivals.push_back(&candidate);
  }
  std::ranges::stable_sort(rivals, {}, [](const Candidate* rival) {
    return std::pair(rival->fits ? 0 : device_bytes_of(*rival), seconds_of(*rival));
  });

  const auto kind_of = [](const Candidate& candidate) {
    const Plan& plan = candidate.layout->plan();
    return std::tuple(plan.schedule, plan.stage_starts.size(), plan.microbatch_size, sharding_of(candidate),
                      memory_of(candidate));
  };
  const auto mesh_of = [](const Candidate& candidate) { return candidate.layout->plan().mesh.sizes(); };
  std::set kinds = {kind_of(winner)};
  std::set meshes = {mesh_of(winner)};
  std::vector<Alternative> list;
  for (const Candidate* rival : rivals) {
    const bool listed = mesh_of(*rival) == mesh_of(winner)
                            ? kinds.size() <= runners_up_on_same_mesh && kinds.insert(kind_of(*rival)).second
                            : meshes.size() <= runners_up_on_other_meshes && meshes.insert(mesh_of(*rival)).second;
    if (!listed) continue;
    const Plan& plan = rival->layout->plan();
    list.push_back(
        {plan.mesh, plan.schedule, sharding_of(*rival), static_cast<int>(plan.stage_starts.size()) / plan.mesh.pipeline,
         plan.microbatch_size, seconds_of(*rival), device_bytes_of(*rival), rival->seconds.has_value(),
         rival->fits ? why_slower(rival->estimate, winner.estimate, seconds_of(*rival) / best) : "does not fit",
         memory_of(*rival)});
  }
  return list;
}

}  // namespace tessera::planner
