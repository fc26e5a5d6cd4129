#include "tessera/io/file_stamp.hpp"

#include <sys/stat.h>

#include <cerrno>
#include <system_error>

#include "tessera/core/error.hpp"

namespace tessera {
namespace {

std::array<int64_t, 4> stamp_of(const std::filesystem::path& file) {
  struct stat status {};
  if (stat(file.c_str(), &status) != 0) {
    refuse("{}: cannot be read: {}", file.string(), std::generic_category().message(errno));
  }
  return {static_cast<int64_t>(status.st_ino), status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

}  // namespace

FileStamp::FileStamp(std::filesystem::path file) : file_(std::move(file)), status_(stamp_of(file_)) {}

void FileStamp::require_unchanged() const {
  if (stamp_of(file_) == status_) return;
  refuse("{}: was rewritten after the job began; data must not change during a run", file_.string());
}

}  // namespace tessera
