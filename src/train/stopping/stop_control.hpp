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
  StopControl(const Settings& settings, int64_t checkpoint_bytes, int64_t validation_batches, const Job& job);

  struct Orders {
    bool save = false;
    std::optional<Ending> stop;  // After the save.
  };
  // Collective. Ask again after a save: it took time, and was timed.
  Orders poll(bool validation_follows);

  void stepped(double seconds);
  void validated(double seconds);
  void saved(double seconds);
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
  bool stepped_ = false;
  bool stop_file_ = false, save_file_ = false;  // As rank 0 last saw them.
  bool save_file_is_stuck_ = false;
};

}  // namespace tessera
