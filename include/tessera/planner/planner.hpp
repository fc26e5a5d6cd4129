#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tessera/deck/deck.hpp"
#include "tessera/graph/graph_source.hpp"
#include "tessera/lowering/lower.hpp"

namespace tessera {

struct Resources {
  Target target;
  std::vector<int> nodes = {0};  // For each rank, a number that names its node.
  // The least that any rank has free. On the CPU they are the same bytes.
  int64_t device_bytes = 0, host_bytes = 0;
  std::optional<Cluster> cluster;  // From a cluster file. Empty: typical rates and links.

  int ranks() const { return static_cast<int>(nodes.size()); }
};

struct PlanRequest {
  const Deck& deck;  // For the place of a key in messages.
  const Settings& settings;
  GraphSource model;
  Resources resources;
  bool training = true;
  // The plan in the checkpoint, if any. It is used again unless what it was made from has changed, which is what
  // makes a restart repeat the same bits.
  std::string earlier_plan;
  std::function<std::string()> given_plan;              // Reads the file that parallel.plan names.
  std::optional<int64_t> steps = settings.train.steps;  // Of the whole run, if that is known.
};

// A plan that the search considered and did not choose.
struct Alternative {
  Mesh mesh;
  std::string schedule, sharding;
  int virtual_stages = 1;
  int64_t microbatch_size = 0;
  double step_seconds = 0;
  int64_t device_bytes = 0;
  bool simulated = false;  // Otherwise its figures are lower bounds.
  std::string reason;
  std::string memory;  // Its placement and recomputation, in a few words.
};

// Seconds of a step for which the rank that computes most does each of these. On a GPU they overlap.
struct StepTimes {
  double compute = 0, collectives = 0, messages = 0, offload = 0;
};

struct PlannedModel {
  Plan plan;
  CompiledModel compiled;
  std::string sharding;       // What chose the strategies: megatron, solver or random.
  int64_t library_bytes = 0;  // What libraries may take of the device, outside the arena.
  double step_seconds = 0;    // Simulated.
  Cluster rates;              // What the simulation assumed.
  bool measured = false;      // Whether `rates` are. Otherwise they are the cluster file's, or typical.
  StepTimes time;
  std::vector<Alternative> alternatives;
  bool search_complete = true;         // Otherwise the search ended at its limit, and a faster plan may exist.
  std::string json;                    // plan.json
  bool reused = false, given = false;  // It is the checkpoint's, or parallel.plan's.
  std::vector<std::string> warnings;
  std::set<std::string> avoided_paths;  // The device's fast paths that have failed a check.
  std::string checked_on;               // Identifies the executable, cards and libraries on which it has passed one.

  const JobProgram& step() const { return compiled.step(); }
};

// The checkpoint's plan, else the one that parallel.plan names, else the simplest of those that the deck
// allows and that are nearly the fastest. Refuses what cannot fit. Libraries are allowed what they usually take.
PlannedModel plan_model(const PlanRequest& request);
// The model that has this `json`, which another rank has planned for the same request.
PlannedModel adopt_plan(const PlanRequest& request, const std::string& json);

// Predicts again. With `may_change`, takes another plan if that is clearly faster, so that noise seldom changes a
// run's bits.
void allow_for_rates(const PlanRequest& request, const Cluster& measured, bool may_change, PlannedModel& model);

// A short model with the kernels and communicators of this one. It leaves most of the device free if it can do so
// with no more memory in either pool.
CompiledModel plan_rehearsal(const PlanRequest& request, const PlannedModel& model);

// A tiny model with the ops of a planned one, under the same mesh, strategies, schedule, recomputation and kinds of
// placement.
struct Miniature {
  Plan plan;
  CompiledModel compiled;
  // For one rank. The global batch is its one microbatch many times over, so both have the same mean gradient.
  Plan reference_plan;
  CompiledModel reference;
  OptimizerSettings optimizer;  // Its first slot shows the gradient, and its update is smooth in that.
};
// Nothing if no form of the model is small enough for the reference kernels.
std::optional<Miniature> plan_miniature(const PlanRequest& request, const PlannedModel& model);
// Puts into the model's JSON what a check has set in it.
void record_check(const PlanRequest& request, PlannedModel& model);

// Plans again, on the same mesh, if what the rehearsal measured can make a difference.
void allow_for_libraries(const PlanRequest& request, int64_t library_bytes, PlannedModel& model);
// Whether it recomputes, or moves weights or optimizer state.
bool gives_up_speed_for_memory(const PlannedModel& model);

// Of its tensors: the weights, the stored state, and the optimizer's slots.
int64_t checkpoint_bytes(const Graph& graph, const OptimizerSettings& optimizer);
// Of the frozen tensors under LoRA, which a run saves once and its checkpoints leave out.
int64_t base_bytes(const Graph& graph);

// What the host's budget has left for a background save's snapshot, beside the arenas.
int64_t room_for_snapshot(const PlanRequest& request, const PlannedModel& model);

// One rank's FLOP/s, against which a plan counts its MFU: the cluster file's peak in the plan's compute type, or else
// the rate of a large GEMM.
double peak_rate(const PlannedModel& model);

// For the log.
std::vector<std::string> describe_plan(const PlannedModel& model);
// What `tessera plan` prints of a plan.json. With `explain`, each op's strategy and cost too.
std::string plan_report(const std::string& json, bool explain);

}  // namespace tessera
