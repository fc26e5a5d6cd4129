#include "expectation.hpp"

#include <algorithm>
#include <cmath>

#include "../tuning.hpp"

namespace tessera::planner {
namespace {

auto likeness(const Candidate& candidate) {
  const Plan& plan = candidate.layout->plan();
  const PlacementOptions& own = candidate.recipe.placement;
  return std::tuple(plan.mesh.sizes(), plan.schedule, own.policy, own.prefer_whole_copies, own.shard_param_frac,
                    own.max_prefetch, candidate.estimate.offloads);
}

std::tuple<bool, bool, bool, bool> broad_likeness(const Candidate& candidate) {
  const Mesh& mesh = candidate.layout->plan().mesh;
  return {mesh.pipeline > 1, mesh.tensor() > 1, candidate.estimate.offloads, candidate.estimate.traffic > 0};
}

}  // namespace

double expected_seconds(const Candidate& candidate) {
  const Estimate& estimate = candidate.estimate;
  const PlacementOptions& placement = candidate.recipe.placement;
  double seconds = estimate.seconds() + tuning::share_of_messages_exposed * estimate.exchanges;
  if (!estimate.may_evict) return seconds;
  // Messages and a layer's collectives are launched in turn with the state's, so they wait for them.
  const Mesh& mesh = candidate.layout->plan().mesh;
  const double busy = estimate.traffic / estimate.seconds();
  if (mesh.pipeline > 1) {
    seconds *= 1 + busy * tuning::delay_of_traffic_in_pipeline;
  } else if (mesh.tensor() > 1) {
    seconds *= 1 + busy * tuning::delay_of_traffic_beside_tensors;
  }
  seconds *= 1 + tuning::delay_of_traffic * busy * busy;
  if (placement.max_prefetch == 0) seconds *= tuning::delay_without_prefetch;
  const double wanted = tuning::comfortable_room * (mesh.pipeline > 1 ? tuning::gaps_of_pipeline : 1);
  const double room = std::ranges::min(estimate.ranks, {}, &Estimate::Rank::room).room;
  return seconds *
         (1 + tuning::delay_of_tightness * std::max(wanted - room / static_cast<double>(placement.device_bytes), 0.0));
}

// One bad trial may be chance, so the best of its like counts.
void Shortfalls::record(const Candidate& simulated) {
  const double shortfall = std::min(*simulated.seconds / expected_seconds(simulated), tuning::most_shortfall);
  double& like = close_.try_emplace(likeness(simulated), shortfall).first->second;
  like = std::min(like, shortfall);
  broad_[broad_likeness(simulated)] = std::sqrt(like);
}

double Shortfalls::of(const Candidate& candidate) const {
  if (const auto like = close_.find(likeness(candidate)); like != close_.end()) return like->second;
  const auto like = broad_.find(broad_likeness(candidate));
  return like != broad_.end() ? like->second : 1;
}

}  // namespace tessera::planner
