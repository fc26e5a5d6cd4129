#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "ending.hpp"
#include "tessera/checkpoint/background_saves.hpp"
#include "tessera/core/stopwatch.hpp"
#include "tessera/data/data_source.hpp"
#include "tessera/execute/time_account.hpp"
#include "tessera/rundir/metrics.hpp"

namespace tessera {

// One job's progress line, plan.json, metrics.csv, jobs.csv and summary.json. Only rank 0 has one.
class RunReport {
 public:
  struct Facts {
    int64_t first_step = 0;      // The last one done before this job.
    bool keeps_metrics = false;  // Otherwise the rows up to there are not this run's.
    bool branch = false;         // Then it has no rows up to the step at which it began.
    int64_t last_step = 0;
    int64_t device_bytes = 0, host_bytes = 0, offload_bytes = 0;
    int ranks = 1;
    double predicted_seconds = 0;     // For a step.
    std::optional<double> peak_rate;  // One rank's FLOP/s, against which the MFU is counted.
    int64_t positions_per_step = 0;   // A language model's tokens and padding.
    std::vector<DataEntry> validation_entries;
  };

  RunReport(std::filesystem::path directory, const Facts& facts, const std::string& plan);

  void add(const StepMetrics& row);
  // For the step at which this job began.
  void add_validation(const ValidationMetrics& validation);
  // Before a save: the steps up to it are never run again, so their rows must outlast a crash.
  void sync() { metrics_.sync(); }
  // `snapshot_bytes` is the largest of any rank, and 0 for a save that was not in the background.
  void saved(const FinishedSave& save, int64_t snapshot_bytes);
  // The table has no rows if the ranks could not be asked.
  void finish(const Ending& ending, const TimingTable& timing, std::optional<int64_t> best_step);

  // For a job that has no report yet, or whose main thread is stuck. A negative step is not known.
  static void report_failure(const std::filesystem::path& directory, int64_t step, const std::string& cause);

  // Whether the summary in `directory` already says that the run finished at `step`.
  static bool says_finished(const std::filesystem::path& directory, int64_t step);

 private:
  // Sums over some steps.
  struct Throughput {
    double steps = 0, seconds = 0, items = 0, operations = 0;  // Items are tokens, or a network's samples.

    void add(const StepMetrics& row);
  };

  void print_progress(const StepMetrics& row);
  void print_entries(const ValidationMetrics& validation) const;
  std::optional<double> mfu(double rate) const;

  std::filesystem::path directory_;
  Facts facts_;
  MetricsFile metrics_;
  std::vector<double> step_seconds_, save_seconds_;
  int64_t snapshot_bytes_ = 0;
  Stopwatch since_start_, since_line_;
  Throughput all_, unprinted_;
  std::optional<double> loss_, validation_loss_;  // The last ones.
  std::vector<double> expert_loads_;              // By sparse layer, as a running mean of recent steps.
};

}  // namespace tessera
