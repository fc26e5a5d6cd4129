#pragma once

#include <chrono>
#include <filesystem>
#include <mutex>
#include <thread>
#include <vector>

namespace tessera {

struct ClaimTiming {
  std::chrono::milliseconds refresh{2'000};
  std::chrono::milliseconds patience{30'000};  // Another host's marker that stands still for so long is a dead job's.
};

// Keeps other jobs out of a run directory while it lives, without file locks: docs/internals/runtime.md has the
// protocol. One rank of a job holds it.
class RunClaim {
 public:
  // Creates the directory if need be. Refuses if a live job is in it, and removes the markers of dead ones.
  explicit RunClaim(std::filesystem::path directory, ClaimTiming timing = {});
  RunClaim(const RunClaim&) = delete;
  RunClaim& operator=(const RunClaim&) = delete;
  // Also removes the directories that it created, if nothing has been put into them.
  ~RunClaim();

  // Fails if another job has taken this one for dead, as it may after a long suspension.
  void require_held();

 private:
  void create_directory();
  void refresh();
  void release();

  std::filesystem::path directory_, marker_;
  ClaimTiming timing_;
  std::vector<std::filesystem::path> created_;  // Deepest first.
  std::mutex mutex_;
  std::chrono::steady_clock::time_point refreshed_ = std::chrono::steady_clock::now();
  bool lost_ = false;
  std::jthread refresher_;
};

}  // namespace tessera
