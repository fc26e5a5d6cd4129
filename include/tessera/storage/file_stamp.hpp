#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace tessera {

// Tells whether a data file has been written to or replaced since the job opened it. Threads may share one.
class FileStamp {
 public:
  // What any rank may find out for all: the size, and the hash of a small file.
  using Contents = std::vector<uint64_t>;
  static Contents contents_of(const std::filesystem::path& file);

  // It does not open the file. Each rank takes its own stamp, since nodes may each have a copy.
  FileStamp(std::filesystem::path file, const Contents& contents);
  explicit FileStamp(const std::filesystem::path& file) : FileStamp(file, contents_of(file)) {}

  // Call it after a read: if it passes, what was read is what the file held at the start.
  void require_unchanged() const;

 private:
  std::filesystem::path file_;
  mutable std::array<int64_t, 4> status_;
  std::optional<uint64_t> hash_;  // Of a small file, which may then be touched or copied back.
};

}  // namespace tessera
