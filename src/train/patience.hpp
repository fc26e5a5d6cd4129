#pragma once

#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/data/data_source.hpp"

namespace tessera {

// Losses compare only under the same one.
inline std::string validation_fingerprint(const DataSource& validation, const Settings& settings) {
  return fmt::format("{}-{}{}{}", validation.fingerprint(), settings.data.sequence_length,
                     settings.data.packing == Packing::packed ? "-packed" : "",
                     settings.train.objective == Objective::dpo ? fmt::format("-{}", settings.train.dpo_beta) : "");
}

// train.patience. Its count is in the header, so that it carries over a restart.
class Patience {
 public:
  Patience() = default;
  // `validation` may be null. Other validation data starts the count again.
  Patience(const Settings& settings, const DataSource* validation, CheckpointHeader& header)
      : limit_(validation != nullptr ? settings.train.patience : 0), interval_(settings.train.evaluate_every) {
    if (limit_ > 0) fingerprint_ = validation_fingerprint(*validation, settings);
    if (header.plateau && header.plateau->data_fingerprint != fingerprint_) header.plateau.reset();
  }

  // Only validations on the schedule count, so that it does not matter where a job ends.
  void record(CheckpointHeader& header, double loss) const {
    if (limit_ == 0 || interval_ == 0 || header.step % interval_ != 0) return;
    if (header.plateau && loss >= header.plateau->lowest_loss) {
      ++header.plateau->validations;
    } else {
      header.plateau = {loss, 0, fingerprint_};
    }
  }

  bool has_run_out(const CheckpointHeader& header) const {
    return header.plateau && header.plateau->validations >= limit_;
  }

 private:
  int64_t limit_ = 0, interval_ = 0;
  std::string fingerprint_;
};

}  // namespace tessera
