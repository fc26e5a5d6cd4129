#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "tessera/core/units.hpp"

// What cannot be read, or may not be written, is refused: the user can change that. Any other failed write is a
// failure.
namespace tessera {

// A regular file, read and written at given offsets, whole or not at all. Threads may share one.
// Each transfer is a heartbeat.
class File {
 public:
  enum class Mode : uint8_t { read, update, create };
  File(std::filesystem::path path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const;
  void read(int64_t offset, std::span<std::byte> bytes) const;
  void write(int64_t offset, std::span<const std::byte> bytes);
  // Sends these bytes on their way to the disk, so that it works while the next are prepared and `sync` has little
  // left.
  void start_sync(int64_t offset, int64_t bytes);
  // Waits for the disk, which is also when a network file system reports a full one. Later reads then come from
  // its server, but on a local disk they may come from the cache.
  void sync();

 private:
  std::filesystem::path path_;
  int descriptor_;
};

// Refuses a file of more than `limit` bytes.
std::string read_file(const std::filesystem::path& path, int64_t limit = GiB);

// Readers, and a job that follows a crash, find the old contents or the new.
void write_file_atomically(const std::filesystem::path& path, std::string_view text);

// The name under which `path` is written until it is complete. It has Tessera's name in it, so it is nobody else's.
std::filesystem::path partial_path(const std::filesystem::path& path);
// Renames within a directory, and waits until the disk has the new name.
void rename_durably(const std::filesystem::path& from, const std::filesystem::path& to);
// Renames to NAME.SUFFIX, or else to NAME.SUFFIX-2 and so on, so that nothing is replaced. Returns the new file name.
std::string set_aside(const std::filesystem::path& path, std::string_view suffix);
// The same for a copy: the file stays where it is.
std::string keep_copy(const std::filesystem::path& path, std::string_view suffix);
void make_directories(const std::filesystem::path& path);

}  // namespace tessera
