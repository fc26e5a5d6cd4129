// Preloaded, this gives the file system whichever faults were defined when it was compiled.
#include <dlfcn.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <utility>

#ifdef LOCK_ERROR  // As on a Lustre mount without `flock`.
extern "C" int flock(int /*descriptor*/, int /*operation*/) {
  errno = LOCK_ERROR;
  return -1;
}
#endif

#ifdef UNREMOVABLE_STEP
extern "C" int remove(const char* path) {
  static const auto real = reinterpret_cast<decltype(&remove)>(dlsym(RTLD_NEXT, "remove"));
  if (std::strstr(path, UNREMOVABLE_STEP) == nullptr) return real(path);
  errno = EBUSY;
  return -1;
}
#endif

#ifdef WRITE_MICROSECONDS  // Writes are also short, as POSIX allows.
extern "C" ssize_t pwrite(int descriptor, const void* bytes, size_t count, off_t offset) {
  static const auto real = reinterpret_cast<decltype(&pwrite)>(dlsym(RTLD_NEXT, "pwrite"));
  if (count > 1000) usleep(WRITE_MICROSECONDS);
  return real(descriptor, bytes, count > 4000 ? 4000 : count, offset);
}
#endif

inline bool is_partial_checkpoint(int descriptor) {
  char path[4096] = {};
  return readlink(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), path, sizeof path - 1) > 0 &&
         std::strstr(path, ".h5.partial") != nullptr;
}

#ifdef STOP_IN_A_SAVE
extern "C" int fsync(int descriptor) {
  static bool stopped = false;
  if (is_partial_checkpoint(descriptor) && !std::exchange(stopped, true)) std::raise(SIGSTOP);
  return 0;
}
#endif

// A checkpoint is not on the disk, for any thread but the main one, until the file GATE exists.
#ifdef GATE
extern "C" int fsync(int descriptor) {
  while (gettid() != getpid() && is_partial_checkpoint(descriptor) && access(GATE, F_OK) != 0) usleep(1000);
  return 0;
}
#endif

// The server has lost the first byte that a thread other than the main one wrote.
#ifdef LOST_IN_THE_BACKGROUND
extern "C" ssize_t pwrite(int descriptor, const void* bytes, size_t count, off_t offset) {
  static const auto real = reinterpret_cast<decltype(&pwrite)>(dlsym(RTLD_NEXT, "pwrite"));
  const ssize_t done = real(descriptor, bytes, count, offset);
  const char other = static_cast<char>(~*static_cast<const char*>(bytes));
  if (gettid() != getpid() && is_partial_checkpoint(descriptor)) real(descriptor, &other, 1, offset);
  return done;
}
#endif

// Each folder has inherited this many stripes, and an attribute that is set goes to a file beside it.
#ifdef LUSTRE_STRIPES
extern "C" ssize_t getxattr(const char* /*path*/, const char* name, void* value, size_t size) {
  if (std::strcmp(name, "lustre.lov") != 0) return -1;
  const uint16_t stripes = LUSTRE_STRIPES;
  std::memcpy(static_cast<char*>(value) + 28, &stripes, sizeof stripes);
  return static_cast<ssize_t>(size);
}

extern "C" int setxattr(const char* path, const char* name, const void* value, size_t size, int /*flags*/) {
  std::ofstream(std::string(path) + "/../" + name).write(static_cast<const char*>(value), size);
  return 0;
}
#endif

// Each opening of a file whose name has this text is logged to standard error.
#ifdef LOGGED_NAME
extern "C" int open(const char* path, int flags, int mode) {
  static const auto real = reinterpret_cast<decltype(&open)>(dlsym(RTLD_NEXT, "open"));
  if (std::strstr(path, LOGGED_NAME) != nullptr) dprintf(STDERR_FILENO, "opened %s\n", path);
  return real(path, flags, mode);
}
extern "C" int open64(const char* path, int flags, int mode) { return open(path, flags, mode); }
#endif

#ifdef HANG_IN_A_SAVE
extern "C" int fsync(int descriptor) {
  while (is_partial_checkpoint(descriptor)) pause();
  return 0;
}
#endif

// Rank 1's disk is full. Once rank 0 has laid the checkpoint out, it takes this long for each write.
#ifdef FULL_BESIDE_MICROSECONDS
static bool laid_out = false;

extern "C" ssize_t pwrite(int descriptor, const void* bytes, size_t count, off_t offset) {
  static const auto real = reinterpret_cast<decltype(&pwrite)>(dlsym(RTLD_NEXT, "pwrite"));
  if (!is_partial_checkpoint(descriptor)) return real(descriptor, bytes, count, offset);
  if (std::strcmp(std::getenv("OMPI_COMM_WORLD_RANK"), "1") == 0) {
    errno = ENOSPC;
    return -1;
  }
  if (laid_out) usleep(FULL_BESIDE_MICROSECONDS);
  return real(descriptor, bytes, count, offset);
}

extern "C" int fsync(int descriptor) {
  laid_out = laid_out || is_partial_checkpoint(descriptor);
  return 0;
}
#endif
