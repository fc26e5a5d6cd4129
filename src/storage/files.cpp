#include "tessera/storage/files.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "tessera/core/error.hpp"
#include "tessera/core/progress.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

std::string last_error() { return std::generic_category().message(errno); }

int open_descriptor(const fs::path& path, File::Mode mode) {
  if (mode != File::Mode::read) {
    const int flags = O_RDWR | O_CLOEXEC | (mode == File::Mode::create ? O_CREAT | O_TRUNC : 0);
    const int descriptor = open(path.c_str(), flags, 0666);
    if (descriptor >= 0) return descriptor;
    const bool forbidden = errno == EACCES || errno == EPERM || errno == EROFS;
    throw Error(forbidden ? ExitStatus::bad_input : ExitStatus::failed,
                fmt::format("{}: cannot be written: {}", path.string(), last_error()));
  }
  // Without O_NONBLOCK, opening a named pipe waits for ever.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) refuse("{}: cannot be read: {}", path.string(), last_error());
  struct stat status {};
  if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor);
    refuse("{}: is {}", path.string(), S_ISDIR(status.st_mode) ? "a directory, not a file" : "not a regular file");
  }
  return descriptor;
}

// On a local file system the page cache is always right. On a network one it can hide other nodes' writes.
bool is_local(int descriptor) {
  struct statfs system {};
  if (fstatfs(descriptor, &system) != 0) return false;
  return system.f_type == EXT4_SUPER_MAGIC || system.f_type == XFS_SUPER_MAGIC || system.f_type == BTRFS_SUPER_MAGIC ||
         system.f_type == OVERLAYFS_SUPER_MAGIC;
}

fs::path unused_name(const fs::path& path, std::string_view suffix) {
  fs::path name = fmt::format("{}.{}", path.string(), suffix);
  for (int copy = 2; fs::exists(fs::symlink_status(name)); ++copy) {
    name = fmt::format("{}.{}-{}", path.string(), suffix, copy);
  }
  return name;
}

}  // namespace

File::File(fs::path path, Mode mode) : path_(std::move(path)), descriptor_(open_descriptor(path_, mode)) {}

File::~File() { close(descriptor_); }

int64_t File::size() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) refuse("{}: cannot be read: {}", path_.string(), last_error());
  return status.st_size;
}

void File::read(int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t done = pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) refuse("{}: cannot be read at byte {}: {}", path_.string(), offset, last_error());
    if (done == 0) refuse("{}: is cut short: it ends before byte {}", path_.string(), offset + std::ssize(bytes));
    offset += done;
    bytes = bytes.subspan(done);
    heartbeat();
  }
}

void File::write(int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t done = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) fail("{}: cannot be written at byte {}: {}", path_.string(), offset, last_error());
    offset += done;
    bytes = bytes.subspan(done);
    heartbeat();
  }
}

void File::start_sync(int64_t offset, int64_t bytes) {
  // Only a hint: any error is kept for the fsync.
  sync_file_range(descriptor_, offset, bytes, SYNC_FILE_RANGE_WRITE);
}

void File::sync() {
  if (fsync(descriptor_) != 0) fail("{}: cannot be written: {}", path_.string(), last_error());
  if (!is_local(descriptor_)) posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED);
}

std::string read_file(const fs::path& path, int64_t limit) {
  const File file(path, File::Mode::read);
  const int64_t size = file.size();
  if (size > limit) refuse("{}: is {}, over the limit of {}", path.string(), format_bytes(size), format_bytes(limit));
  std::string text(size, '\0');
  file.read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

void write_file_atomically(const fs::path& path, std::string_view text) {
  unlink(partial_path(path).c_str());  // A link would be written through.
  File file(partial_path(path), File::Mode::create);
  try {
    file.write(0, std::as_bytes(std::span(text)));
    file.sync();
    rename_durably(file.path(), path);
  } catch (const Error&) {
    unlink(file.path().c_str());
    throw;
  }
}

fs::path partial_path(const fs::path& path) { return path.string() + ".tessera-partial"; }

void rename_durably(const fs::path& from, const fs::path& to) {
  if (rename(from.c_str(), to.c_str()) != 0) {
    fail("{}: cannot be renamed to {}: {}", from.string(), to.filename().string(), last_error());
  }
  const fs::path directory = to.has_parent_path() ? to.parent_path() : ".";
  const int descriptor = open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  // Some file systems cannot sync a directory, and say so with EINVAL.
  const std::string error = descriptor < 0 || (fsync(descriptor) != 0 && errno != EINVAL) ? last_error() : "";
  if (descriptor >= 0) close(descriptor);
  if (!error.empty()) fail("{}: cannot be synced: {}", directory.string(), error);
}

std::string set_aside(const fs::path& path, std::string_view suffix) {
  const fs::path aside = unused_name(path, suffix);
  rename_durably(path, aside);
  return aside.filename();
}

std::string keep_copy(const fs::path& path, std::string_view suffix) {
  const fs::path copy = unused_name(path, suffix);
  write_file_atomically(copy, read_file(path, 16 * GiB));
  return copy.filename();
}

void make_directories(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) refuse("{}: cannot create this directory: {}", path.string(), error.message());
}

}  // namespace tessera
