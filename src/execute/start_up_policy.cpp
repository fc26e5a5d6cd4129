#include "tessera/execute/start_up_policy.hpp"

#include <algorithm>
#include <set>

namespace tessera {
namespace {

// An exchange counts as no kind.
std::set<std::pair<std::string, std::optional<CollectiveKind>>> communication_of(const JobProgram& job) {
  std::set<std::pair<std::string, std::optional<CollectiveKind>>> found;
  for (const Partition& partition : job.communicators) found.emplace(partition.name, std::nullopt);
  for (const Program& program : job.programs) {
    for (const Instruction& instruction : program.instructions) {
      if (const auto* collective = std::get_if<Collective>(&instruction.operation))
        found.emplace(job.communicators[collective->communicator].name, collective->kind);
    }
  }
  return found;
}

}  // namespace

bool worth_measuring(const PlanRequest& request, const PlannedModel& model) {
  if (!request.training || request.resources.cluster) return false;
  const bool one_node = model.plan.cluster.node_devices == request.resources.ranks();
  return !one_node || !request.steps || static_cast<double>(*request.steps) * model.step_seconds > 0.2;
}

bool choice_needs_rates(const PlanRequest& request, const PlannedModel& model) {
  if (request.resources.cluster || model.reused || model.given) return false;
  const int ranks = request.resources.ranks();
  if (model.plan.cluster.node_devices < ranks) return true;
  return model.step_seconds > negligible_step_seconds && (ranks > 1 || gives_up_speed_for_memory(model));
}

bool worth_rehearsing(const PlanRequest& request, const PlannedModel& model) {
  if (!request.training) return false;
  const Resources& free = request.resources;
  const MemorySettings& memory = request.settings.memory;
  const bool automatic = memory.placement == "auto";
  // Several GPUs' communicators take too much, and too variable an amount, to be guessed under any policy.
  if (free.target.kind != DeviceKind::cpu) return automatic || free.ranks() > 1;
  const int64_t needed = model.compiled.device_bytes + model.compiled.host_bytes + model.library_bytes;
  return automatic && (memory.device_budget || gives_up_speed_for_memory(model) || needed > free.device_bytes / 2);
}

bool check_is_due(std::optional<bool> wanted, const PlannedModel& model, const std::string& here) {
  return wanted.value_or(!model.reused || model.checked_on != here);
}

bool communicates_otherwise(const JobProgram& rehearsed, const JobProgram& step) {
  return !std::ranges::includes(communication_of(rehearsed), communication_of(step));
}

}  // namespace tessera
