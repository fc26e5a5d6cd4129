#include "tessera/storage/disk_space.hpp"
#include "tessera/core/stopwatch.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include <fmt/core.h>

#include "tessera/core/units.hpp"

namespace tessera {
namespace {

// Only an allocation shows a quota. Some file systems write zeros for it, so it is given up after a few seconds.
int error_of_allocating(const std::filesystem::path& probe, int64_t bytes) {
  const int descriptor = open(probe.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) return errno;
  const Stopwatch watch;
  int error = 0;
  for (int64_t done = 0; done < bytes && error == 0 && watch.seconds() < 3; done += GiB) {
    if (fallocate(descriptor, 0, done, std::min(GiB, bytes - done)) != 0) error = errno;
  }
  close(descriptor);
  unlink(probe.c_str());
  return error;
}

}  // namespace

std::optional<std::string> lack_of_room(const std::filesystem::path& probe, int64_t files, int64_t bytes) {
  rlimit largest{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_FSIZE, &largest);
  if (largest.rlim_cur < static_cast<rlim_t>(bytes)) {
    return fmt::format("a file may have at most {} (ulimit -f)", format_bytes(static_cast<int64_t>(largest.rlim_cur)));
  }
  std::error_code error;
  const std::filesystem::space_info space = std::filesystem::space(probe.parent_path(), error);
  const bool known = !error && space.capacity > 0;  // Some FUSE mounts report no size.
  if (known && space.available / bytes < static_cast<uintmax_t>(files)) {
    return fmt::format("the disk has {} free", format_bytes(static_cast<int64_t>(space.available)));
  }
  const auto wanted = std::min(static_cast<rlim_t>(files) * static_cast<rlim_t>(bytes), largest.rlim_cur);
  const int refusal = error_of_allocating(probe, static_cast<int64_t>(wanted));
  if (refusal != ENOSPC && refusal != EDQUOT) return std::nullopt;
  return fmt::format("so much cannot be allocated ({})", std::generic_category().message(refusal));
}

}  // namespace tessera
