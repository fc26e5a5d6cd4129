#pragma once

#include <atomic>
#include <deque>

#include "tessera/core/progress.hpp"
#include "tessera/device/device.hpp"

namespace tessera {

// Follows one run of a program for the watchdog. The host issues far ahead of a GPU, and a stream that stalls does so
// in communication, so each collective and exchange is followed by a mark that shows when it is over.
class RunTracker {
 public:
  // A ring of marks, large enough that the GPU's launch queue fills first.
  static constexpr int marks_needed = 1024;
  RunTracker(const Program& program, Marks& marks);

  void issuing(int index);
  void issued(int index);
  // Returns when all communication is over.
  void drain();

 private:
  static constexpr int none = -1;
  struct Unfinished {
    int instruction, mark;
  };

  void catch_up();
  void wait_until_at_most(size_t unfinished);
  std::string describe_place() const;

  const Program& program_;
  Marks& marks_;
  int next_mark_ = 0;
  std::deque<Unfinished> unfinished_;
  std::atomic<int> issuing_ = none, oldest_unfinished_ = none;
  ProgressDetail detail_{[this] { return describe_place(); }};
};

}  // namespace tessera
