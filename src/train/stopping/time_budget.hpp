#pragma once

#include <cstdint>
#include <optional>

namespace tessera {

// Whether a job can take one more step and still save before its time limit. Times are in seconds.
class TimeBudget {
 public:
  TimeBudget(double limit, int64_t checkpoint_bytes, int64_t validation_batches,
             std::optional<double> earlier_save = {})
      : limit_(limit),
        checkpoint_bytes_(checkpoint_bytes),
        validation_batches_(validation_batches),
        earlier_save_(earlier_save) {}

  void measured_step(double seconds);
  void measured_validation(double seconds);
  void measured_save(double seconds);

  // A save that is `pending` in the background has to end before the last one starts.
  bool allows_step(double elapsed, bool with_validation, bool pending = false) const;
  double limit() const { return limit_; }

 private:
  double limit_;
  int64_t checkpoint_bytes_, validation_batches_;
  std::optional<double> earlier_save_;
  double step_ = 0;  // Each is the longest so far.
  std::optional<double> validation_, save_;
};

// The seconds from the start of the process to the limit: the sooner of run.time_limit and Slurm's. `slurm_end` is the
// value of SLURM_JOB_END_TIME or null, and `start` is in Unix seconds like it.
std::optional<double> time_limit_of(std::optional<double> from_deck, const char* slurm_end, double start);

}  // namespace tessera
