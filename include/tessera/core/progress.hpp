#pragma once

#include <cstdint>
#include <functional>
#include <string>

// What this rank is doing, and whether it still advances. The watchdog and the crash report read it.
namespace tessera {

// Records progress. It takes nanoseconds, on any thread; every loop that can take long must call it. Within Job::agree,
// the beats of the main thread also count for the ranks that wait for this one.
void heartbeat();
// The same, and from now on the rank is doing `activity`: a literal such as "saving a checkpoint".
void heartbeat(const char* activity);
// The same, and from now on the rank works on this step, counted from 1.
void heartbeat_at_step(int64_t step);

struct Progress {
  uint64_t beats = 0;
  int64_t step = 0;  // 0 before the first.
  const char* activity = nullptr;
};
// Safe in a signal handler.
Progress current_progress();
// "at step 3, training", and the detail if there is one.
std::string describe_progress();

// While it lives, descriptions end with what `describe` returns. That is called on another thread. One at a time.
class ProgressDetail {
 public:
  explicit ProgressDetail(std::function<std::string()> describe);
  ProgressDetail(const ProgressDetail&) = delete;
  ProgressDetail& operator=(const ProgressDetail&) = delete;
  ~ProgressDetail();
};

// While it lives, each heartbeat of the thread that made it calls `on_beat`.
class HeartbeatListener {
 public:
  explicit HeartbeatListener(std::function<void()> on_beat);
  HeartbeatListener(const HeartbeatListener&) = delete;
  HeartbeatListener& operator=(const HeartbeatListener&) = delete;
  ~HeartbeatListener();

 private:
  std::function<void()> on_beat_;
  const std::function<void()>* outer_;
};

}  // namespace tessera
