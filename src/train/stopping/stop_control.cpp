#include "stop_control.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "stop_signals.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/units.hpp"
#include "tessera/storage/files.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// Short steps must not flood a shared file system's metadata server.
constexpr double seconds_between_looks = 0.25;

double process_start_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count() -
         process_age.seconds();
}

// At Ctrl-C, Open MPI's mpirun kills its ranks a second after it has signalled them, and no rank can change that.
bool mpirun_would_cut_off(double seconds) {
  if (std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr || std::getenv("OMPI_MCA_odls_base_sigkill_timeout") != nullptr)
    return false;
  const int terminal = open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (terminal >= 0) close(terminal);
  return terminal >= 0 && seconds > 1;
}

// `touch` and `echo` write at most a newline. A larger file may be the user's own, with this name by chance.
void withdraw_request(const fs::path& file, std::error_code& error) {
  if (!fs::is_regular_file(file, error) || fs::file_size(file, error) <= 1) {
    fs::remove(file, error);
    return;
  }
  try {
    warn(fmt::format("{}: is not empty, so it is kept as {}", file.string(), set_aside(file, "old")));
  } catch (const Error&) {
    error = std::make_error_code(std::errc::permission_denied);
  }
}

}  // namespace

StopControl::StopControl(const Settings& settings, int64_t checkpoint_bytes, std::optional<double> earlier_save,
                         int64_t validation_batches, const Job& job)
    : directory_(settings.run.directory),
      save_interval_(settings.checkpoint.every_seconds),
      checkpoint_bytes_(checkpoint_bytes),
      job_(job),
      earlier_save_(earlier_save) {
  const auto limit = time_limit_of(settings.run.time_limit, std::getenv("SLURM_JOB_END_TIME"), process_start_time());
  if (!limit) return;
  budget_.emplace(*limit, checkpoint_bytes, validation_batches, earlier_save);
  note(fmt::format("time    {} for this job, by {}", format_duration(*limit),
                   limit == settings.run.time_limit ? "run.time_limit" : "Slurm's limit"));
}

StopControl::Orders StopControl::poll(bool validation_follows) {
  if (job_.rank() == 0) look_for_files();
  enum Vote : uint8_t { stop_file, out_of_time, save_file, save_by_time, first_signal };
  std::array<int64_t, first_signal + stop_signals.size()> votes{};
  votes[stop_file] = stop_file_ ? 1 : 0;
  for (size_t index = 0; index < stop_signals.size(); ++index) {
    votes.at(first_signal + index) = has_arrived(stop_signals.at(index).number) ? 1 : 0;
  }
  // Every job takes a step, or one whose limit is too short would be requeued for ever.
  votes[out_of_time] =
      stepped_ && budget_ && !budget_->allows_step(process_age.seconds(), validation_follows, saving_) ? 1 : 0;
  votes[save_file] = save_file_ ? 1 : 0;
  votes[save_by_time] = stepped_ && save_interval_ > 0 && since_save_.seconds() >= save_interval_ ? 1 : 0;
  job_.sum(votes);
  if (votes[stop_file] > 0) return {true, Ending{ExitStatus::stopped, "the STOP file"}};
  for (size_t index = 0; index < stop_signals.size(); ++index) {
    if (votes.at(first_signal + index) > 0) return {true, Ending{ExitStatus::interrupted, stop_signals.at(index).name}};
  }
  if (votes[out_of_time] > 0) return {true, Ending{ExitStatus::interrupted, "the time limit"}};
  return {.save = votes[save_file] + votes[save_by_time] > 0, .periodic = votes[save_file] == 0};
}

void StopControl::stepped(double seconds) {
  if (budget_) {
    budget_->measured_step(seconds);
    if (!stepped_ && process_age.seconds() > budget_->limit()) {
      warn("the time limit had passed by the end of this job's first step; give jobs more time");
    }
  }
  constexpr double typical_save_rate = 200e6;
  if (!stepped_ && mpirun_would_cut_off(seconds + static_cast<double>(checkpoint_bytes_) / typical_save_rate)) {
    note(fmt::format("stop    with `touch {}`: at Ctrl-C, mpirun would leave too little time to save",
                     (directory_ / "STOP").string()));
  }
  stepped_ = true;
}

void StopControl::validated(double seconds) {
  if (budget_) budget_->measured_validation(seconds);
}

void StopControl::saving() {
  saving_ = true;
  since_save_ = {};
}

void StopControl::saved(double seconds) {
  saving_ = false;
  measured_save_ = std::max(measured_save_.value_or(0), seconds);
  if (budget_) budget_->measured_save(seconds);
  since_save_ = {};
}

void StopControl::answer_save_request() {
  if (!save_file_) return;
  save_file_ = false;
  std::error_code error;
  withdraw_request(directory_ / "SAVE", error);
  if (!error) return;
  save_file_is_stuck_ = true;
  warn(fmt::format("{}: cannot be removed, so this job will ignore it from now on: {}", (directory_ / "SAVE").string(),
                   error.message()));
}

void StopControl::look_for_files() {
  if (since_look_ && since_look_->seconds() < seconds_between_looks) return;
  since_look_.emplace();
  std::error_code ignored;
  stop_file_ = fs::exists(directory_ / "STOP", ignored);
  save_file_ = !save_file_is_stuck_ && fs::exists(directory_ / "SAVE", ignored);
}

}  // namespace tessera
