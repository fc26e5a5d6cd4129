#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "parts.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/units.hpp"

namespace tessera::planner {
namespace {

constexpr const char* automatic_placement = "automatic placement (memory.placement and the three fractions at auto)";

int64_t checked_budget(const PlanRequest& request, const char* key, const std::optional<int64_t>& budget,
                       int64_t available) {
  if (budget && *budget > available) {
    refuse("{}: {} = {}, but a rank has only {}", request.deck.origin(key), key, format_bytes(*budget),
           format_bytes(available));
  }
  return budget.value_or(available);
}

int64_t share_of(int64_t bytes, double share) { return std::llround(std::floor(static_cast<double>(bytes) * share)); }

// Weights and optimizer state, on the pipeline rank that needs most of this pool.
int64_t persistent_bytes(const CompiledModel& model, Pool pool) {
  const auto arena = pool == Pool::device ? &StateLayout::device_bytes : &StateLayout::host_bytes;
  int64_t bytes = 0;
  for (const Buffer& buffer : std::ranges::max_element(model.states, {}, arena)->buffers) {
    bytes += buffer.pool == pool && buffer.use != BufferUse::data ? buffer.bytes : 0;
  }
  return bytes;
}

}  // namespace

Budget::Budget(const PlanRequest& request, int64_t library_bytes, Fill fill)
    : request_(request), library_(library_bytes) {
  const MemorySettings& memory = request.settings.memory;
  const Resources& free = request.resources;
  const bool capped = fill == Fill::usual || request.deck.sets("memory.steady_cuda_cap_ratio");
  fill_ = memory.placement == "auto" && capped ? memory.steady_cuda_cap_ratio : 1;
  const int64_t spare = device_defaults(free.target.kind).spare_bytes;
  beside_ = library_bytes + std::max<int64_t>(spare - share_of(free.device_bytes, 1 - fill_), 0);
  // On a very small device the usual figure for libraries would leave nothing.
  const int64_t room = std::max(share_of(free.device_bytes, fill_) - beside_, share_of(free.device_bytes, fill_ / 2));
  const int64_t budget = checked_budget(request, "memory.device_budget", memory.device_budget, free.device_bytes);
  device_ = std::min(share_of(budget, fill_), room);
  host_ = checked_budget(request, "memory.host_budget", memory.host_budget, free.host_bytes);
  // Data, checkpoints and MPI need some of the host too.
  if (!memory.host_budget) host_ -= std::min(host_ / 16, 4 * GiB);
  together_ = free.target.kind == DeviceKind::cpu ? std::max(free.device_bytes - library_bytes, free.device_bytes / 2)
                                                  : INT64_MAX;
}

double Budget::fullness(double device_bytes, double host_bytes) const {
  const auto share = [](double bytes, int64_t limit) {
    return bytes / static_cast<double>(std::max<int64_t>(limit, 1));
  };
  return std::max(
      {share(device_bytes, device_), share(host_bytes, host_), share(device_bytes + host_bytes, together_)});
}

double Budget::excess(const StateLayout& state) const {
  return static_cast<double>(std::max({state.device_bytes - device_, state.host_bytes - host_,
                                       state.device_bytes + state.host_bytes - together_, int64_t{0}}));
}

bool Budget::allows(const CompiledModel& model) const {
  return std::ranges::all_of(model.states, [&](const StateLayout& state) { return excess(state) == 0; });
}

int64_t Budget::host_room(const CompiledModel& model) const {
  return std::max<int64_t>(std::min(host_, together_ - model.device_bytes) - model.host_bytes, 0);
}

std::vector<std::string> Budget::device_remedies(const PlannedModel& model) const {
  const MemorySettings& memory = request_.settings.memory;
  const int64_t needed = model.compiled.device_bytes;
  std::vector<std::string> remedies;
  const double least = std::ceil(static_cast<double>(needed + 1) / fill_);
  const auto spare = static_cast<double>(request_.resources.device_bytes) - static_cast<double>(beside_) / fill_;
  if (memory.device_budget && least <= spare)
    remedies.push_back(fmt::format("memory.device_budget = {:.0f} or more", least));
  if (static_cast<double>(needed) * fill_ <= static_cast<double>(device_))
    remedies.emplace_back("a higher memory.steady_cuda_cap_ratio");
  if (memory.placement != "auto") remedies.emplace_back(automatic_placement);
  if (memory.reduce_gradients == ReduceGradients::step) remedies.emplace_back("memory.reduce_gradients = auto");
  if (memory.recompute == Recompute::none || memory.recompute == Recompute::selective)
    remedies.emplace_back("memory.recompute = full");
  if (memory.chunk_size > needed / 64) remedies.emplace_back("a smaller memory.chunk_size");
  if (model.plan.microbatch_size > least_microbatch_size(model.plan)) {
    remedies.emplace_back("a smaller parallel.microbatch_size");
  } else if (model.plan.microbatch_size > 1) {
    remedies.emplace_back("a smaller model.norm_group, which changes batch norm's statistics");
  }
  if (request_.settings.data.sequence_length > 1) remedies.emplace_back("a shorter data.sequence_length");
  if (!memory.device_budget || least > spare) {
    remedies.push_back(
        fmt::format("devices of {}", format_bytes(std::llround(least + static_cast<double>(beside_) / fill_))));
  }
  return remedies;
}

std::vector<std::string> Budget::host_remedies(const PlannedModel& model) const {
  const MemorySettings& memory = request_.settings.memory;
  std::vector<std::string> remedies;
  if (memory.host_budget && model.compiled.host_bytes <= request_.resources.host_bytes) {
    remedies.push_back(fmt::format("memory.host_budget = {} or more", model.compiled.host_bytes));
  }
  if (memory.placement != "auto") remedies.push_back(fmt::format("smaller offload fractions, {}", automatic_placement));
  if (memory.placement == "auto" && memory.device_budget) remedies.emplace_back("a larger memory.device_budget");
  return remedies;
}

std::string Budget::objection(const PlannedModel& model) const {
  const CompiledModel& needs = model.compiled;
  std::string advice;
  const auto advise = [&](const char* pool, const std::vector<std::string>& remedies) {
    advice += fmt::format("\nFor {}, use {}{}more memory", pool, fmt::join(remedies, ", "),
                          remedies.empty() ? "" : ", or else ");
  };
  if (needs.device_bytes > device_) advise("the device", device_remedies(model));
  if (needs.host_bytes > host_) advise("the host", host_remedies(model));
  if (advice.empty()) advise("both together", {"a smaller model"});
  const int64_t on_device = persistent_bytes(needs, Pool::device);
  const int64_t on_host = persistent_bytes(needs, Pool::host);
  return fmt::format(
      "the model does not fit. With {} sample(s) a microbatch{}, a rank needs\n"
      "  on the device {} ({} of weights and optimizer state, {} of gradients, gathered weights and activations), and "
      "may use {}{}\n"
      "  on the host {} ({} of weights and optimizer state, {} of gradients and staging), and may use {}{}{}",
      model.plan.microbatch_size, model.plan.recomputed.empty() ? "" : " and recomputation",
      format_bytes(needs.device_bytes), format_bytes(on_device), format_bytes(needs.device_bytes - on_device),
      format_bytes(device_), fill_ < 1 ? fmt::format(" (memory.steady_cuda_cap_ratio = {} of its budget)", fill_) : "",
      format_bytes(needs.host_bytes), format_bytes(on_host), format_bytes(needs.host_bytes - on_host),
      format_bytes(host_),
      together_ == INT64_MAX ? "" : fmt::format("\n  on the CPU both are in the same {}", format_bytes(together_)),
      advice);
}

}  // namespace tessera::planner
