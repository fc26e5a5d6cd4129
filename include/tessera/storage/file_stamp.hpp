#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>

namespace tessera {

// Tells whether a data file has been written to or replaced since the job opened it. Threads may share one.
class FileStamp {
 public:
  explicit FileStamp(std::filesystem::path file);

  // Call it after a read: if it passes, what was read is what the file held at the start.
  void require_unchanged() const;

 private:
  std::filesystem::path file_;
  mutable std::array<int64_t, 4> status_;
  std::optional<uint64_t> hash_;  // Of a small file, which may then be touched or copied back.
};

}  // namespace tessera
