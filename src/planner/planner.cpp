#include <fmt/format.h>

#include <algorithm>

#include "file/plan_file.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/units.hpp"
#include "tuning.hpp"

namespace tessera {
namespace {

using namespace planner;

// Margins are for choosing a plan. One that is stored need only fit, so that a restart repeats its bits even if a
// little less is free.
std::optional<std::string> shortage(const PlanRequest& request, const PlannedModel& model) {
  const Resources& free = request.resources;
  const MemorySettings& memory = request.settings.memory;
  const int64_t host = model.compiled.host_bytes, arena = model.compiled.device_bytes;
  const int64_t beside = model.library_bytes + (free.target.kind == DeviceKind::cpu ? host : 0);
  const int64_t device_room = std::min(free.device_bytes - beside, memory.device_budget.value_or(INT64_MAX));
  const int64_t host_room = std::min(free.host_bytes, memory.host_budget.value_or(INT64_MAX));
  if (arena <= device_room && host <= host_room) return std::nullopt;
  return fmt::format("needs {} on the device and {} on the host, and may use {} and {}", format_bytes(arena),
                     format_bytes(host), format_bytes(std::max<int64_t>(device_room, 0)), format_bytes(host_room));
}

// Scales the runners-up's times by the same factor.
void predict_anew(const PlanRequest& request, const Cluster& rates, PlannedModel& model) {
  const double before = model.step_seconds;
  predict(request, rates, model);
  if (before <= 0 || before == model.step_seconds) return;
  for (Alternative& other : model.alternatives) {
    other.step_seconds *= model.step_seconds / before;
    other.simulated = false;
  }
}

std::optional<PlannedModel> reuse(const PlanRequest& request, std::vector<std::string>& warnings) {
  if (!made_for(request, request.earlier_plan)) return std::nullopt;
  try {
    PlannedModel model = read_plan(request, request.earlier_plan, "the checkpoint's plan");
    if (const auto lack = shortage(request, model)) refuse("the checkpoint's plan {}", *lack);
    model.reused = true;
    return model;
  } catch (const Error& error) {
    if (error.status() != ExitStatus::bad_input) throw;
    warnings.emplace_back(error.what());
    return std::nullopt;
  }
}

std::string where_given(const PlanRequest& request) {
  return fmt::format("{}: parallel.plan {}", request.deck.origin("parallel.plan"),
                     request.settings.parallel.plan.value_or("").string());
}

void require_room(const PlanRequest& request, const PlannedModel& model) {
  if (const auto lack = shortage(request, model)) refuse("{}: it {}", where_given(request), *lack);
}

// A plan is made for training. Other jobs take it if they can.
std::optional<PlannedModel> given(const PlanRequest& request, std::vector<std::string>& warnings) {
  try {
    PlannedModel model = read_plan(request, request.given_plan(), where_given(request));
    check_pins(request, model, where_given(request));
    model.library_bytes = library_allowance(request, model.plan, model.sharding != "megatron");
    require_room(request, model);
    model.checked_on.clear();
    model.alternatives.clear();  // They lost under other conditions.
    model.given = true;
    return model;
  } catch (const Error& error) {
    if (error.status() != ExitStatus::bad_input) throw;
    if (request.training) refuse("{}. Make a new plan, or set parallel.plan=none", error.what());
    warnings.emplace_back(error.what());
    return std::nullopt;
  }
}

// A fast path that was wrong once may be so only at times, so no later plan of the run takes it again.
void record(const PlanRequest& request, PlannedModel& model) {
  model.avoided_paths.merge(avoided_paths_of(request.earlier_plan));
  model.json = write_plan(request, model);
}

void conclude(const PlanRequest& request, PlannedModel& model) {
  record(request, model);
  std::ranges::move(plan_warnings(request, model), std::back_inserter(model.warnings));
}

}  // namespace

PlannedModel plan_model(const PlanRequest& request) {
  const Plan base = base_plan(request);
  std::vector<std::string> warnings;
  std::optional<PlannedModel> model = reuse(request, warnings);
  if (!model && request.settings.parallel.plan) model = given(request, warnings);
  if (model) {
    predict_anew(request, base.cluster, *model);
  } else {
    model = search_plans(request, list_parallel_configs(request), base.cluster, std::nullopt);
  }
  model->warnings = std::move(warnings);
  conclude(request, *model);
  return std::move(*model);
}

PlannedModel adopt_plan(const PlanRequest& request, const std::string& json) {
  PlannedModel model = read_plan(request, json, "the first rank's plan");
  model.json = json;
  return model;
}

void allow_for_rates(const PlanRequest& request, const Cluster& measured, bool may_change, PlannedModel& model) {
  predict_anew(request, measured, model);
  if (may_change) {
    PlannedModel rival = search_plans(request, list_parallel_configs(request), measured, std::nullopt);
    if (rival.step_seconds * tuning::gain_worth_new_plan < model.step_seconds) {
      std::erase_if(model.warnings, [&, stale = plan_warnings(request, model)](const std::string& warning) {
        return std::ranges::count(stale, warning) > 0;
      });
      rival.warnings = std::move(model.warnings);
      std::ranges::move(plan_warnings(request, rival), std::back_inserter(rival.warnings));
      model = std::move(rival);
    }
  }
  model.measured = true;
  record(request, model);
}

void record_check(const PlanRequest& request, PlannedModel& model) { record(request, model); }

bool gives_up_speed_for_memory(const PlannedModel& model) {
  const StateShares shares = shares_of(model.compiled);
  return !model.plan.recomputed.empty() || shares.sharded_weights + shares.offloaded_optimizer > 0;
}

void allow_for_libraries(const PlanRequest& request, int64_t library_bytes, PlannedModel& model) {
  const int64_t earlier = std::exchange(model.library_bytes, library_bytes);
  if (library_bytes == earlier) return;
  const Budget usual(request, library_bytes, Fill::usual), whole(request, library_bytes, Fill::whole);
  // One that the search let use the spare share may go on using it.
  const bool uses_spare = model.compiled.device_bytes > Budget(request, earlier, Fill::usual).device_bytes();
  const Budget& budget = uses_spare ? whole : usual;
  // A plan that uses under half of its memory limit would be the same under a higher one.
  const int64_t limit = model.plan.placement.device_bytes;
  const bool shaped = gives_up_speed_for_memory(model) || model.compiled.device_bytes > limit / 2;
  if (model.given) {
    require_room(request, model);
  } else if (!budget.allows(model.compiled) || (budget.device_bytes() > limit && shaped)) {
    // The rehearsal has measured this mesh's communicators.
    std::vector<Plan> configs = list_parallel_configs(request);
    std::erase_if(configs,
                  [&mesh = model.plan.mesh](const Plan& config) { return config.mesh.sizes() != mesh.sizes(); });
    PlannedModel revised = search_plans(request, configs, model.rates, library_bytes);
    revised.measured = model.measured;
    revised.warnings = std::move(model.warnings);
    model = std::move(revised);
  }
  record(request, model);
}

}  // namespace tessera
