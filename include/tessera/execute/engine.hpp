#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "tessera/data/batches.hpp"
#include "tessera/execute/model_state.hpp"
#include "tessera/execute/ports.hpp"
#include "tessera/execute/tensor_scales.hpp"
#include "tessera/models/model.hpp"
#include "tessera/planner/planner.hpp"
#include "tessera/setup/run_setup.hpp"

namespace tessera {

class StepSampler;
class TimeAccount;

// A graph's sums, each divided by the weight of the scored targets.
struct Scores {
  Scores() = default;
  Scores(Sums sums, int64_t scored, double total_weight);

  double loss() const { return means.at(loss_result); }
  // Empty if the graph has no such sum.
  std::optional<double> metric(const std::string& name) const;

  Sums means;
  int64_t scored_targets = 0;
  double weight = 0;
};

struct StepOutcome : Scores {
  double gradient_norm = 0;
  std::optional<double> balance_loss;  // The mean over samples and layers.
  std::vector<double> expert_loads;    // By sparse layer: the busiest expert's tokens over the mean.
};

// All ranks call it together, for each microbatch. Each part of a sample's outputs goes to one rank alone.
using OutputHandler = std::function<void(const Batch&, const Outputs&)>;

struct Evaluation {
  Range samples = {0, INT64_MAX};
  // An engine that trains has no classifier's outputs.
  OutputHandler take_outputs;
  const char* result = outputs_result;
};

// Of a global batch, as Batch has them.
struct BatchCounts {
  int64_t scored = 0, tokens = 0, attended = 0;
  double weight = 0;  // Of the scored targets.
};

struct PlannedJob {
  PlannedModel model;
  int64_t snapshot_room = 0;  // As room_for_snapshot.
};

// A model that is planned, verified and resident on this job's devices. Whatever runs a program is collective.
class Engine {
 public:
  // The weights come from the setup's checkpoint, else from model.init_from, else from the seed. `last_step` is that
  // of a run that trains.
  Engine(const RunSetup& setup, const Job& job, std::optional<int64_t> last_step = {});
  ~Engine();

  StepOutcome train(const Batch& batch, const StepValues& values, const BatchCounts& counts, TimeAccount& account);
  Scores evaluate(const DataSource& data, const Evaluation& what = {});

  // The weights with which the run began, and then those that the setup gives again.
  void load_initial_weights();
  void load(const RunSetup& setup);

  // Collective: those of the global batch, of which `batch` is this rank's share.
  BatchCounts counts_of(const Batch& batch) const;
  // Collective: fails if ranks that hold the same part of the state disagree on it.
  void check_replicas() const { state_.check_replicas(job_); }

  // Collective: the most that any rank has allocated.
  int64_t peak_bytes(Pool pool) const { return -job_.minimum(-executor_.allocated_bytes(pool)); }
  // Otherwise the optimizer's moments start at zero.
  bool restored_moments() const { return restored_ == Restore::everything; }

  TensorScales::Maxima fp8_maxima() const { return scales_.maxima(); }

  BatchLayout batch_layout() const;
  // Of one sample of a network.
  Shape output_shape(const char* result = outputs_result) const;
  // What this rank computes of each sample's outputs.
  SamplePart output_part(const char* result = outputs_result) const;
  const PlannedModel& model() const { return model_; }
  int64_t snapshot_room() const { return planned_.snapshot_room; }
  const ModelState& state() const { return state_; }
  const Device& device() const { return *device_; }

 private:
  SamplePart own_part() const;
  const Program& own(const std::string& entry_point) const;
  void run(const std::string& entry_point, const IssueListener& listener = {});
  void run_step(TimeAccount& account);
  Outputs outputs_of(const char* result, Range samples, int microbatch) const;

  const Settings& settings_;
  Family family_;
  Job job_;
  std::unique_ptr<Device> device_;
  Executor executor_;
  PlannedJob planned_;
  const PlannedModel& model_ = planned_.model;
  ModelState state_;
  Ports ports_;
  TensorScales scales_;
  bool weighs_;                           // The targets have weights.
  std::unique_ptr<StepSampler> sampler_;  // For training.
  Restore restored_ = Restore::weights;
  uint64_t runs_ = 0, steps_ = 0;
};

}  // namespace tessera
