#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tessera/data/batches.hpp"
#include "tessera/setup/task.hpp"

namespace tessera {

// A training job's data: which files it has, whether they are the checkpoint's, and where the job starts in them.
// The constructor and `batch_of` are collective.
class TrainingData {
 public:
  TrainingData(const RunSetup& setup, const Job& job);

  const RunData& sources() const { return data_; }
  const DataSource& train() const { return *data_.train; }
  const DataSource* validation() const { return data_.validation.get(); }

  const std::string& fingerprint() const { return fingerprint_; }
  // For the checkpoint of the step at which the job starts.
  const DataRecord& record() const { return record_; }
  // Step k of this job takes positions offset() + (k - 1) * train.batch_size onwards.
  int64_t offset() const { return offset_; }
  // How it differs from the checkpoint's training data, if at all.
  const std::optional<std::string>& change() const { return change_; }

  // For the log.
  void describe(const Settings& settings, int64_t last_step) const;

  // Before the first batch.
  void start(const Settings& settings, const BatchLayout& layout);
  Batch batch_of(int64_t step);

 private:
  void open(const RunSetup& setup);
  void find_change(const RunSetup& setup);
  void find_position(const RunSetup& setup);

  const Job& job_;
  RunData data_;
  std::string fingerprint_;
  DataRecord record_;
  int64_t offset_ = 0;
  std::optional<std::string> change_;
  std::unique_ptr<BatchReader> reader_;
};

}  // namespace tessera
