#include "tessera/train/watchdog.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

#include "tessera/comm/job.hpp"
#include "tessera/core/progress.hpp"

namespace tessera {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr Seconds tick(0.1);
constexpr int unsettled = -1;

struct Watch {
  std::atomic<double> stall_seconds = default_stall_seconds;
  std::atomic<int> status = unsettled;
  std::atomic<int> rank = -1;  // Not known before MPI runs.
  std::mutex listener_mutex;
  std::function<void(const std::string&)> listener;
};

// Never destroyed, since the thread outlives `main`.
Watch& watch() {
  static auto* const state = new Watch;
  return *state;
}

std::string place() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const int rank = watch().rank;
  return rank < 0 ? fmt::format("process {} ({})", getpid(), host.data())
                  : fmt::format("rank {} ({})", rank, host.data());
}

// The main thread may hold the lock of any stream.
void print(const std::string& line) {
  [[maybe_unused]] const auto written = write(STDERR_FILENO, line.data(), line.size());
}

void tell_listener(const std::string& cause) {
  const std::lock_guard lock(watch().listener_mutex);
  try {
    if (watch().listener) watch().listener(cause);
  } catch (const std::exception& error) {
    print(fmt::format("warning: {}\n", error.what()));
  }
}

// Only the main thread may call MPI. What could block, on a full pipe or a dead file system, gets a thread of its own.
[[noreturn]] void end_job(double stall_seconds) {
  const std::string stall = fmt::format("nothing has advanced for {:g} s (run.stall_timeout)", stall_seconds);
  const int status = watch().status;
  if (status == unsettled) {
    const std::string cause = fmt::format("{}: {}: {}", place(), stall, describe_progress());
    std::thread(print, fmt::format("error on {}\n", cause)).detach();
    std::thread(tell_listener, cause).detach();
  } else {
    std::thread(print, fmt::format("warning on {}: {} since the job's work ended; leaving with its status, {}\n",
                                   place(), stall, status))
        .detach();
  }
  // The other ranks report meanwhile. One that stays silent is the likely cause.
  std::this_thread::sleep_for(Seconds(std::clamp(0.3 * stall_seconds, 1.0, 3.0)));
  std::_Exit(status == unsettled ? static_cast<int>(ExitStatus::failed) : status);
}

[[noreturn]] void keep_watch() {
  uint64_t seen = current_progress().beats;
  // Counting ticks, not reading a clock, lets a job that was suspended as a whole go on.
  Seconds idle(0);
  while (true) {
    std::this_thread::sleep_for(tick);
    const double stall_seconds = watch().stall_seconds;
    const uint64_t beats = current_progress().beats;
    idle = std::exchange(seen, beats) == beats ? idle + tick : Seconds(0);
    if (stall_seconds > 0 && idle.count() >= stall_seconds) end_job(stall_seconds);
  }
}

}  // namespace

void start_watchdog() {
  heartbeat("starting MPI and reading the deck");
  std::thread(keep_watch).detach();
}

void set_stall_timeout(double seconds) {
  heartbeat("starting");
  watch().rank = Job::world().rank();
  watch().stall_seconds = seconds;
}

void settle_exit_status(ExitStatus status) {
  heartbeat("ending");
  watch().status = static_cast<int>(status);
}

StallListener::StallListener(std::function<void(const std::string&)> on_stall) {
  const std::lock_guard lock(watch().listener_mutex);
  watch().listener = std::move(on_stall);
}

StallListener::~StallListener() {
  const std::lock_guard lock(watch().listener_mutex);
  watch().listener = nullptr;
}

}  // namespace tessera
