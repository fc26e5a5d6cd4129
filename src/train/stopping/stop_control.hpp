#pragma once

#include <filesystem>
#include <optional>

#include "../ending.hpp"
#include "tessera/comm/job.hpp"
#include "tessera/core/stopwatch.hpp"
#include "tessera/deck/settings.hpp"
#include "time_budget.hpp"

namespace tessera {

// Between steps, turns what any rank has seen of clocks, signals and the user's files into one decision for all.
class StopControl {
 public:
  // `earlier_save` is what one took in an earlier job, in seconds.
  StopControl(const Settings& settings, int64_t checkpoint_bytes, std::optional<double> earlier_save,
              int64_t validation_batches, const Job& job);

  struct Orders {
    bool save = false;
    std::optional<Ending> stop;  // After the save.
    bool periodic = false;       // Nobody waits for the save.
  };
  // Collective. Ask again after a save: it took time, and was timed.
  Orders poll(bool validation_follows);

  void stepped(double seconds);
  void validated(double seconds);
  void saving();
  void saved(double seconds);
  // The longest of this job, or else the earlier one.
  std::optional<double> save_seconds() const { return measured_save_ ? measured_save_ : earlier_save_; }
  // The state at this step is on the disk, which answers a SAVE file.
  void answer_save_request();

 private:
  void look_for_files();

  std::filesystem::path directory_;
  double save_interval_;
  int64_t checkpoint_bytes_;
  const Job& job_;
  std::optional<TimeBudget> budget_;
  Stopwatch since_save_;
  std::optional<Stopwatch> since_look_;
  std::optional<double> earlier_save_, measured_save_;
  bool stepped_ = false, saving_ = false;
  bool stop_file_ = false, save_file_ = false;  // As rank 0 last saw them.
  bool save_file_is_stuck_ = false;
};

}  // namespace tessera
