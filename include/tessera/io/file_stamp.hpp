#pragma once

#include <array>
#include <cstdint>
#include <filesystem>

namespace tessera {

// Tells whether a data file has been written to or replaced since the job opened it.
class FileStamp {
 public:
  explicit FileStamp(std::filesystem::path file);

  // Call it after a read: if it passes, what was read is what the file held at the start.
  void require_unchanged() const;

 private:
  std::filesystem::path file_;
  std::array<int64_t, 4> status_;
};

}  // namespace tessera
