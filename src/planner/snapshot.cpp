#include <algorithm>
#include <cmath>
#include <numeric>

#include "parts.hpp"

namespace tessera {

// The rank that writes most has about its share of its pipeline rank's state. Blocks that tensor ranks have split are
// dealt out over the whole job.
int64_t planner::snapshot_bytes(const PlanRequest& request, const PlannedModel& model) {
  const CompiledModel& compiled = model.compiled;
  const int64_t checkpoint = checkpoint_bytes(compiled.graph, request.settings.optimizer);
  if (model.plan.mesh.tensor() > 1) return checkpoint / model.plan.mesh.ranks();
  std::vector<double> by_rank(compiled.states.size());
  for (size_t chunk = 0; chunk < compiled.chunk_slots.size(); ++chunk) {
    const Chunk& own = compiled.chunk_layout.chunks[chunk];
    if (own.group == ParameterGroup::base) continue;
    by_rank[compiled.chunk_pipeline_ranks[chunk].front()] +=
        static_cast<double>(own.elements * (1 + std::ssize(compiled.chunk_slots[chunk])));
  }
  const double largest = std::ranges::max(by_rank) / std::reduce(by_rank.begin(), by_rank.end());
  return std::llround(static_cast<double>(checkpoint) * largest / model.plan.mesh.size(all_axes));
}

int64_t room_for_snapshot(const PlanRequest& request, const PlannedModel& model) {
  return planner::Budget(request, model.library_bytes, planner::Fill::whole).host_room(model.compiled);
}

}  // namespace tessera
