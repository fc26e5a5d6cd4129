#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tessera/storage/files.hpp"

namespace tessera {

struct ValidationMetrics {
  double loss = 0;
  std::optional<double> accuracy, margin;
  std::vector<std::optional<double>> entry_losses;  // Where the validation data has several entries.
};

struct StepMetrics {
  int64_t step = 0;
  double loss = 0, grad_norm = 0, learning_rate = 0, step_seconds = 0, samples_per_second = 0;
  std::optional<ValidationMetrics> validation;
  std::optional<double> tokens_per_second;  // A language model's, without padding.
  int64_t scored_targets = 0;
  std::optional<double> accuracy;  // A classifier's, or DPO's.
  std::optional<int64_t> tokens_seen;
  std::optional<double> margin, z_loss, balance_loss;
  std::vector<double> expert_loads;  // By sparse layer. The file has the largest.
  double operations = 0;             // The model's FLOPs. They are not in the file.
};

// metrics.csv, with each step exactly once across restarts.
class MetricsFile {
 public:
  // Drops the rows after `last_step`, which this job will run again, and gives the file the form that a job writes. If
  // that loses anything else, a copy is kept, with a warning.
  // It has a column for each of `entries` validation losses, or for more if it had those before.
  MetricsFile(std::filesystem::path file, int64_t last_step, size_t entries = 0);
  // Of the last row, or 0.
  int64_t last_step() const { return last_step_; }
  void append(const StepMetrics& row);
  // Changes the last row.
  void set_validation(const ValidationMetrics& validation);
  // Call it before saving a checkpoint, so that a crash of the node cannot lose rows that will not be run again.
  void sync();

 private:
  void open();
  void rewrite();
  void undo_outside_change();

  std::filesystem::path path_;
  std::string text_;  // What the file should hold.
  std::optional<uint64_t> inode_;
  int64_t last_step_ = 0;
  size_t entries_ = 0;
  std::unique_ptr<File> file_;
};

// False if the file is absent or empty. Refuses another program's.
bool has_own_metrics(const std::filesystem::path& file);

// For a job that continues none of the file's rows: if there are any, it gets another name, with a warning, and this
// returns true.
bool set_metrics_aside(const std::filesystem::path& file);

}  // namespace tessera
