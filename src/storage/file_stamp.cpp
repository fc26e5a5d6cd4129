#include "tessera/storage/file_stamp.hpp"

#include <sys/stat.h>
#include <xxhash.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <system_error>
#include <utility>

#include "tessera/core/error.hpp"
#include "tessera/storage/files.hpp"

namespace tessera {
namespace {

std::array<int64_t, 4> stamp_of(const std::filesystem::path& file) {
  struct stat status {};
  if (stat(file.c_str(), &status) != 0) {
    refuse("{}: cannot be read: {}", file.string(), std::generic_category().message(errno));
  }
  return {static_cast<int64_t>(status.st_ino), status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

// Only a hash of the whole file proves it unchanged, but start-up must not read all the data, so hashing has a budget.
bool affords_hash(int64_t bytes) {
  static std::atomic<int64_t> left = 32 * MiB;
  if (bytes > left) return false;
  left -= bytes;
  return true;
}

uint64_t hash_of_file(const std::filesystem::path& file) {
  const std::string bytes = read_file(file);
  return XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace

FileStamp::Contents FileStamp::contents_of(const std::filesystem::path& file) {
  const int64_t bytes = stamp_of(file)[1];
  Contents contents = {static_cast<uint64_t>(bytes)};
  if (affords_hash(bytes)) contents.push_back(hash_of_file(file));
  return contents;
}

FileStamp::FileStamp(std::filesystem::path file, const Contents& contents)
    : file_(std::move(file)), status_(stamp_of(file_)) {
  if (contents.size() > 1) hash_ = contents[1];
  if (static_cast<uint64_t>(status_[1]) == contents.at(0)) return;
  refuse("{}: has {} bytes, and had {} a moment ago or on another node; all ranks need the same data", file_.string(),
         status_[1], contents[0]);
}

void FileStamp::require_unchanged() const {
  const std::array<int64_t, 4> now = stamp_of(file_);
  static std::mutex mutex;
  const std::lock_guard held(mutex);
  if (now == status_) return;
  if (hash_ && now[1] == status_[1] && hash_of_file(file_) == hash_) {
    status_ = now;
    return;
  }
  refuse("{}: was rewritten after the job began{}; data must not change during a run", file_.string(),
         hash_ ? "" : ", or has a new time stamp");
}

}  // namespace tessera
