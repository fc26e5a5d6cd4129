#include "tessera/rundir/run_claim.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <condition_variable>

#include "job_marker.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/storage/files.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// Far more than the clocks of a cluster differ by.
constexpr auto surely_dead = 10min;

template <class Condition>
bool comes_true(std::chrono::milliseconds limit, const Condition& condition) {
  const auto end = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() >= end) return false;
    heartbeat();
    std::this_thread::sleep_for(20ms);
  }
  return true;
}

bool is_live(const JobMarker& other, const fs::path& own, ClaimTiming timing) {
  if (const std::optional<bool> lives = other.process_lives()) return *lives;
  const fs::path file = own.parent_path() / other.name();
  const auto seen = fresh_modification_time(file);
  if (!seen || fresh_modification_time(own).value_or(*seen) - *seen > surely_dead) return false;
  note(fmt::format("waiting up to {} to see whether the job on {} is still running",
                   format_duration(std::chrono::duration<double>(timing.patience).count()), other.host));
  return comes_true(timing.patience, [&] { return fresh_modification_time(file) != seen; }) &&
         fresh_modification_time(file);
}

// Each job writes its marker before it lists the others, so of two that start together at least one sees both. If both
// do, the later name gives way.
void require_alone(const fs::path& own, ClaimTiming timing) {
  const fs::path directory = own.parent_path();
  for (const JobMarker& other : JobMarker::all_in(directory)) {
    const fs::path file = directory / other.name();
    if (file == own) continue;
    if (!is_live(other, own, timing)) {
      std::error_code error;
      if (fs::remove(file, error)) note(fmt::format("the last job, on {}, did not end in order", other.host));
    } else if (file < own || !comes_true(2 * timing.refresh, [&] { return !fresh_modification_time(file); })) {
      refuse("{}: another job is running here (process {} on {}). Let it end, or set another run.directory",
             directory.string(), other.process, other.host);
    }
  }
}

}  // namespace

RunClaim::RunClaim(fs::path directory, ClaimTiming timing)
    : directory_(std::move(directory)), marker_(directory_ / JobMarker::own().name()), timing_(timing) {
  try {
    create_directory();
    const File created(marker_, File::Mode::create);
    // A thread of its own, since a step or a save may take longer than another job waits for a refresh.
    refresher_ = std::jthread([this](const std::stop_token& stop) {
      std::condition_variable_any wake;
      std::unique_lock held(mutex_);
      while (!wake.wait_for(held, stop, timing_.refresh, [&] { return stop.stop_requested(); })) refresh();
    });
    require_alone(marker_, timing_);
  } catch (...) {
    release();
    throw;
  }
}

RunClaim::~RunClaim() { release(); }

void RunClaim::require_held() {
  const std::lock_guard held(mutex_);
  if (std::chrono::steady_clock::now() - refreshed_ >= timing_.refresh) refresh();
  if (!lost_) return;
  fail(
      "{}: this job's marker is gone: another job has taken the directory over, or it was removed. Nothing more is "
      "written there",
      directory_.string());
}

void RunClaim::create_directory() {
  std::error_code error;
  for (fs::path path = directory_; path.has_relative_path(); path = path.parent_path()) {
    if (fs::symlink_status(path, error).type() != fs::file_type::not_found) break;
    created_.push_back(path);
  }
  fs::create_directories(directory_, error);
  if (error) refuse("run.directory '{}' cannot be created: {}", directory_.string(), error.message());
}

void RunClaim::refresh() {
  if (lost_) return;
  const auto now = std::chrono::steady_clock::now();
  if (utimensat(AT_FDCWD, marker_.c_str(), nullptr, 0) != 0) {
    if (errno != ENOENT) return;  // The file system may recover.
    try {
      // If it is too early for a takeover, somebody only deleted the marker, and the run goes on.
      lost_ = now - refreshed_ >= timing_.patience || !JobMarker::all_in(directory_).empty();
      if (!lost_) const File again(marker_, File::Mode::create);
    } catch (const std::exception&) {
      lost_ = true;
    }
  }
  refreshed_ = now;
}

void RunClaim::release() {
  refresher_ = {};
  std::error_code ignored;
  fs::remove(marker_, ignored);
  for (const fs::path& path : created_) fs::remove(path, ignored);
}

}  // namespace tessera
