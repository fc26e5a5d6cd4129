#pragma once

#include <future>
#include <memory>

#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/core/stopwatch.hpp"

namespace tessera {

struct FinishedSave {
  std::filesystem::path file;
  double seconds = 0;       // Of work, whether in the background or not.
  double wait_seconds = 0;  // For which it held the caller up.
};

// Does what save_checkpoint does, from a snapshot in host memory and mostly on a thread. The thread never communicates.
// Calls other than the getters are collective.
class BackgroundSaves {
 public:
  BackgroundSaves(std::filesystem::path run_directory, const StateShards& state, const Job& job,
                  std::function<void()> require_claim = {});
  ~BackgroundSaves();

  // This rank's.
  int64_t snapshot_bytes() const { return snapshot_bytes_; }
  bool pending() const { return pending_ != nullptr; }

  // Once, before the first save. The thread touches the snapshot's pages, so that the save need not wait for them.
  void allocate();
  // No save may be pending. The state may change once this returns. `watch` has run since training paused.
  void start(const CheckpointHeader& header, Retention keep, const Stopwatch& watch = {});
  // Takes a pending save as far as all ranks' threads have come, or with `wait` to its end.
  std::optional<FinishedSave> advance(bool wait);

 private:
  struct Pending;

  std::filesystem::path run_directory_;
  const StateShards& state_;
  const Job& job_;
  std::function<void()> require_claim_;
  int64_t snapshot_bytes_;
  std::unique_ptr<float, void (*)(void*)> snapshot_;
  std::future<double> mapping_;
  std::unique_ptr<Pending> pending_;
};

}  // namespace tessera
