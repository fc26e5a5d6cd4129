#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/data/data_source.hpp"

namespace tessera {

// Which steps are saved by step count or validation loss, and which are kept. StopControl handles saves by time and on
// request.
class SavePolicy {
 public:
  SavePolicy() = default;
  // If the validation data has changed, turns `header`'s best step into a milestone. `validation` may be null.
  SavePolicy(const Settings& settings, const DataSource* validation, CheckpointHeader& header);

  // Whether the step that `header` has just reached is the best so far, which it then records there.
  bool record_best(CheckpointHeader& header, std::optional<double> validation_loss) const;
  // Whether that step is to be saved. Also records it if it is the best.
  bool wants(CheckpointHeader& header, std::optional<double> validation_loss) const;

  // During the job the last known good checkpoint is kept, since the next loss may show a newer one to be bad.
  Retention retention(const CheckpointHeader& header) const;
  Retention final_retention(const CheckpointHeader& header, bool finished) const;

  // About how many saves come before the last step's.
  int64_t periodic_saves(int64_t step, int64_t last_step, double step_seconds) const;
  // How many checkpoints more than the `present` steps must fit at once, for a job that goes on to `last_step`.
  int64_t room_needed(const CheckpointHeader& header, const std::vector<int64_t>& present, int64_t last_step,
                      double step_seconds) const;

 private:
  CheckpointSettings settings_;
  int64_t evaluate_every_ = 0;  // 0 unless the best step is kept.
  std::string validation_fingerprint_;
};

// For a run whose loss has blown up and not come back.
std::string describe_blow_up(const LossTrend& trend, const std::filesystem::path& run_directory);

inline bool is_multiple(int64_t step, int64_t interval) { return interval > 0 && step % interval == 0; }

}  // namespace tessera
