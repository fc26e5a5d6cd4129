#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "../parts.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/units.hpp"

namespace tessera::planner {
namespace {

constexpr int64_t most_ranks = 4096;

// The configs that may need least memory: each mesh's simplest schedule, with the narrowest tensor axis or the widest
// within a node.
std::vector<Plan> least_memory_configs(const PlanRequest& request, int node_ranks) {
  std::vector<Plan> configs = list_parallel_configs(request);
  const auto axes = [](const Plan& config) { return std::pair(config.mesh.data(), config.mesh.tensor()); };
  configs.erase(std::ranges::unique(configs, {}, axes).begin(), configs.end());
  const int narrowest =
      std::ranges::min(configs, {}, [](const Plan& config) { return config.mesh.tensor(); }).mesh.tensor();
  int widest = narrowest;
  for (const Plan& config : configs)
    widest = config.mesh.tensor() <= node_ranks ? std::max(widest, config.mesh.tensor()) : widest;
  std::erase_if(
      configs, [&](const Plan& config) { return config.mesh.tensor() != narrowest && config.mesh.tensor() != widest; });
  return configs;
}

bool fits_on(int64_t ranks, int node_ranks, PlanRequest request, int64_t library_bytes) {
  request.resources.nodes.clear();
  for (int rank = 0; rank < ranks; ++rank) request.resources.nodes.push_back(rank / node_ranks);
  const Budget budget(request, library_bytes);
  try {
    return fits_at_all(request, least_memory_configs(request, node_ranks), budget);
  } catch (const Error& error) {  // The deck's pins or the model's sizes rule this count out.
    if (error.status() != ExitStatus::bad_input) throw;
    return false;
  }
}

}  // namespace

std::string advise_on_ranks(const PlanRequest& request, int64_t library_bytes) {
  const ParallelSettings& pins = request.settings.parallel;
  if (pins.pipeline && pins.data && pins.tensor) return "The deck pins the whole mesh, and so the number of ranks";
  const int64_t ranks = request.resources.ranks();
  const int64_t unit = int64_t{pins.pipeline.value_or(1)} * pins.data.value_or(1) * pins.tensor.value_or(1);
  const int on_first_node = base_plan(request).cluster.node_devices;
  const Cluster full = request.resources.cluster.value_or(typical_cluster(request.resources.target.kind));
  const int node_ranks = on_first_node < ranks ? on_first_node : std::max(on_first_node, full.node_devices);
  // Any count within a node, and then whole nodes.
  std::vector<int64_t> counts;
  for (int64_t count = ranks + unit; count <= std::max(most_ranks, 4 * ranks); count += unit) {
    if (count <= node_ranks || count % node_ranks == 0) counts.push_back(count);
  }
  const auto fits = [&](size_t index) { return fits_on(counts[index], node_ranks, request, library_bytes); };
  size_t low = 0, high = 0;
  // The counts that are tried first are the job's times powers of two, which most models can be split over.
  for (int64_t wanted = 2 * ranks; high < counts.size(); ++high) {
    if (counts[high] < wanted && high + 1 < counts.size()) continue;
    if (fits(high)) break;
    low = high + 1;
    wanted = 2 * counts[high];
  }
  if (high == counts.size()) return "More ranks would not be enough";
  while (low < high) {
    const size_t middle = high - low <= 8 ? low : std::midpoint(low, high - 1);
    if (fits(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  const bool shared = request.resources.target.kind == DeviceKind::cpu;
  return fmt::format("It fits on {} ranks that each have as much memory{}", counts[high],
                     shared ? fmt::format(", {}; more ranks on the same hosts would have less",
                                          format_bytes(request.resources.host_bytes))
                            : "");
}

}  // namespace tessera::planner
