#pragma once

#include <functional>
#include <optional>

#include "tessera/checkpoint/background_saves.hpp"
#include "tessera/execute/engine.hpp"

namespace tessera {

// Writes a run's checkpoints, in the background where the deck and the host's memory allow. All calls are collective.
class Saver {
 public:
  using Listener = std::function<void(const FinishedSave&, int64_t snapshot_bytes)>;

  // Refuses checkpoint.background = true without room for the snapshot. Unless a periodic save is expected, the
  // snapshot is only allocated when one comes.
  Saver(const RunSetup& setup, const Engine& engine, const Job& job, bool expects_periodic,
        std::function<void()> require_claim, Listener on_saved);

  // No save may be pending. A `periodic` one may be when this returns.
  void save(const CheckpointHeader& header, Retention keep, bool periodic);
  // Takes a pending save as far as it has come, or with `wait` to its end.
  void advance(bool wait);
  bool pending() const { return background_ && background_->pending(); }

 private:
  void look_for_room();

  const RunSetup& setup_;
  const Engine& engine_;
  const Job& job_;
  std::function<void()> require_claim_;
  Listener on_saved_;
  bool decided_;
  std::optional<BackgroundSaves> background_;
  int64_t snapshot_bytes_ = 0;  // The largest of any rank.
};

}  // namespace tessera
