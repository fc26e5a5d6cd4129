#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace tessera {

// The empty file `running.SYSTEM.PID.START.HOST`. All that it says is in its name, so it is never seen half written.
struct JobMarker {
  std::string system;  // Shared by the processes that can see each other: one boot of one host, and one container.
  std::string process, start, host;

  static JobMarker own();
  static std::vector<JobMarker> all_in(const std::filesystem::path& directory);

  std::string name() const;
  // Empty for a process that cannot be seen from here.
  std::optional<bool> process_lives() const;
};

// Empty if the file is gone. Opening it makes NFS ask the server, where stat alone may answer from a cache.
std::optional<std::chrono::nanoseconds> fresh_modification_time(const std::filesystem::path& file);

}  // namespace tessera
