#pragma once

#include <functional>
#include <string>

#include "tessera/core/error.hpp"

// A rank that has no heartbeat (core/progress.hpp) for too long says where it is stuck and exits with status 1, upon
// which the launcher ends the job. All of this is called on the main thread.
namespace tessera {

inline constexpr double default_stall_seconds = 600;  // As run.stall_timeout's.

// Watches until the process ends, at first with the default. It needs no MPI, whose start can hang too.
void start_watchdog();

// Once MPI runs and the deck is read. 0 is off.
void set_stall_timeout(double seconds);

// The job's work is done, so a stall from now on ends the process with this status.
void settle_exit_status(ExitStatus status);

// While it lives, a stall also calls `on_stall` with the cause, on a thread of its own. The process ends a few seconds
// later even if that hangs or throws. One at a time.
class StallListener {
 public:
  explicit StallListener(std::function<void(const std::string&)> on_stall);
  StallListener(const StallListener&) = delete;
  StallListener& operator=(const StallListener&) = delete;
  ~StallListener();
};

}  // namespace tessera
