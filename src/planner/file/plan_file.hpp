#pragma once

#include <array>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "../parts.hpp"

// plan.json: docs/reference/plans.md describes its fields.
namespace tessera::planner {

inline constexpr int plan_format_version = 1;
using ReduceName = std::pair<std::string_view, ReduceGradients>;
inline constexpr std::array<ReduceName, 3> reduce_names = {{{"auto", ReduceGradients::automatic},
                                                            {"step", ReduceGradients::step},
                                                            {"microbatch", ReduceGradients::microbatch}}};

std::string write_plan(const PlanRequest& request, const PlannedModel& model);
// All that a plan is chosen from, beside the model and the memory that is free.
nlohmann::ordered_json inputs_of(const PlanRequest& request);
nlohmann::ordered_json model_of(const PlanRequest& request);

// Whether this text is a plan that was chosen from the same inputs.
bool made_for(const PlanRequest& request, const std::string& text);
// Those of any plan's text, whatever it was made for.
std::set<std::string> avoided_paths_of(const std::string& text);
// Lowers the plan that the text describes. Refuses one that is damaged, or is for another model or rank count.
PlannedModel read_plan(const PlanRequest& request, const std::string& text, const std::string& where);
// Refuses a plan that was read, if the deck pins something otherwise.
void check_pins(const PlanRequest& request, const PlannedModel& model, const std::string& where);

const char* recompute_word(const Plan& plan, const Graph& graph);
int count_recomputed(const Plan& plan, bool selective);
bool splits_sequence(const Plan& plan);

// Over all ranks' shards.
struct StateShares {
  double sharded_weights = 0, offloaded_optimizer = 0, offloaded_weights = 0;
};
StateShares shares_of(const CompiledModel& model);

}  // namespace tessera::planner
