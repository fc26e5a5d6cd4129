#include "saver.hpp"

#include <algorithm>

#include "tessera/core/log.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/core/stopwatch.hpp"

namespace tessera {

Saver::Saver(const RunSetup& setup, const Engine& engine, const Job& job, bool expects_periodic,
             std::function<void()> require_claim, Listener on_saved)
    : setup_(setup),
      engine_(engine),
      job_(job),
      require_claim_(std::move(require_claim)),
      on_saved_(std::move(on_saved)),
      decided_(setup.settings.checkpoint.background == false) {
  if (setup.settings.checkpoint.background.value_or(expects_periodic)) look_for_room();
}

void Saver::look_for_room() {
  decided_ = true;
  background_.emplace(setup_.settings.run.directory, engine_.state(), job_, require_claim_);
  snapshot_bytes_ = -job_.minimum(-background_->snapshot_bytes());
  const int64_t room = job_.minimum(std::min(engine_.snapshot_room(), engine_.device().available_host_bytes()));
  if (snapshot_bytes_ <= room) return background_->allocate();
  background_.reset();
  const std::string lack = fmt::format("a rank's snapshot takes {}, and the host's budget has {} left",
                                       format_bytes(snapshot_bytes_), format_bytes(room));
  if (!setup_.settings.checkpoint.background) return note("saves   hold training up: " + lack);
  throw SharedError(
      ExitStatus::bad_input,
      fmt::format("{}: checkpoint.background is true, but {}. Set it to auto, or give the job more memory",
                  setup_.deck.origin("checkpoint.background"), lack));
}

void Saver::save(const CheckpointHeader& header, Retention keep, bool periodic) {
  const Stopwatch watch;
  heartbeat("saving a checkpoint");
  if (periodic && !decided_) look_for_room();
  engine_.check_replicas();
  if (periodic && background_) return background_->start(header, keep, watch);
  const std::filesystem::path file =
      save_checkpoint(setup_.settings.run.directory, header, engine_.state(), keep, job_, require_claim_);
  on_saved_({file, watch.seconds(), watch.seconds()}, 0);
}

void Saver::advance(bool wait) {
  if (!pending()) return;
  heartbeat("saving a checkpoint");
  if (const std::optional<FinishedSave> finished = background_->advance(wait)) on_saved_(*finished, snapshot_bytes_);
}

}  // namespace tessera
