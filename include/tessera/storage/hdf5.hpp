#pragma once

#include <cstdint>
#include <filesystem>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "tessera/core/shape.hpp"

// Thin helpers over HDF5's C API. Files that call the API itself include <hdf5.h> too.
namespace tessera::hdf5 {

// HDF5 is usually built without thread safety, so hold this around every direct call to it (even its macros, such
// as H5T_NATIVE_INT, are calls), and never while waiting for another rank or thread. It may be nested. The helpers
// below take it themselves.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock();

// Refuses with "WHAT: HDF5's own cause". Call it straight after the failed call, under the same lock.
[[noreturn]] void refuse_last_error(std::string_view what);

// Passes on the result of an HDF5 call, unless it is negative.
template <class Result>
Result check(Result result, std::string_view what) {
  if (result < 0) refuse_last_error(what);
  return result;
}

// Owns an identifier (hid_t) of any kind.
class Handle {
 public:
  Handle() = default;
  Handle(int64_t id, std::string_view what) : id_(check(id, what)) {}
  Handle(Handle&& other) noexcept : id_(std::exchange(other.id_, -1)) {}
  Handle& operator=(Handle&& other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }
  ~Handle();

  int64_t id() const { return id_; }
  explicit operator bool() const { return id_ >= 0; }

 private:
  int64_t id_ = -1;
};

inline constexpr std::string_view signature = "\x89HDF\r\n\x1A\n";
// Refuses what is not a readable, regular file with something in it.
bool has_signature(const std::filesystem::path& file);

// File access properties that take no file lock: many cluster file systems have none.
Handle access_without_locks(std::string_view what);
Handle open_read_only(const std::filesystem::path& file);

// `name` is a path within the file; `what` starts the message if HDF5 fails.
bool exists(const Handle& file, const std::string& name, std::string_view what);
Handle open_dataset(const Handle& file, const std::string& name, std::string_view what);
Shape shape_of(const Handle& dataset, std::string_view what);
Handle space_of(const Shape& shape, std::string_view what);

// The two spaces that H5Dread and H5Dwrite take, for a box of a dataset that is dense in memory.
struct Box {
  Handle memory, stored;
};
Box select_box(const Handle& dataset, const Shape& start, const Shape& sizes, std::string_view what);

}  // namespace tessera::hdf5
