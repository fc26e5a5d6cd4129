#include "tessera/storage/hdf5.hpp"

#include <hdf5.h>

#include <algorithm>
#include <cstdlib>
#include <type_traits>
#include <vector>

#include "lzf_filter.hpp"
#include "tessera/core/error.hpp"
#include "tessera/storage/files.hpp"

namespace tessera::hdf5 {

// For H5Pset_file_locking.
static_assert(H5_VERSION_GE(1, 12, 1) || (H5_VERSION_GE(1, 10, 7) && !H5_VERSION_GE(1, 11, 0)),
              "Tessera needs HDF5 1.10.7, or 1.12.1 or later");
static_assert(std::is_same_v<hid_t, int64_t>);

namespace {

// HDF5's clean-up can crash after a failed write, and Tessera closes its own files. Starting the library before
// main(), and so before MPI, keeps it from hooking that clean-up to exit() or to MPI_Finalize.
// Only the variable keeps HDF5 from locking the files that it opens by itself, such as an external link's.
[[maybe_unused]] const bool started =
    setenv("HDF5_USE_FILE_LOCKING", "FALSE", 0) == 0 &&  // NOLINT(concurrency-mt-unsafe)
    H5dont_atexit() >= 0 && H5open() >= 0;

}  // namespace

std::unique_lock<std::recursive_mutex> lock() {
  static std::recursive_mutex mutex;
  std::unique_lock held(mutex);
  // A thread-safe HDF5 keeps the printing of errors per thread.
  thread_local bool quiet = false;
  if (!std::exchange(quiet, true)) H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  return held;
}

void refuse_last_error(std::string_view what) {
  [[maybe_unused]] const auto held = lock();
  std::string cause = "HDF5 gives no reason";
  const auto keep_innermost = [](unsigned depth, const H5E_error2_t* error, void* text) -> herr_t {
    if (depth == 0 && error->desc != nullptr) *static_cast<std::string*>(text) = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, keep_innermost, &cause);
  // A failed system call is described at length, with its errno text in quotes.
  constexpr std::string_view marker = "error message = '";
  if (const size_t found = cause.find(marker); found != std::string::npos) {
    const size_t start = found + marker.size();
    cause = cause.substr(start, cause.find('\'', start) - start);
  }
  refuse("{}: {}", what, cause);
}

Handle::~Handle() {
  if (id_ < 0) return;
  const auto held = lock();
  H5Idec_ref(id_);
}

bool has_signature(const std::filesystem::path& file) {
  const File opened(file, File::Mode::read);
  const int64_t last = opened.size() - std::ssize(signature);
  if (opened.size() == 0) refuse("{}: is empty", file.string());
  std::string bytes(signature.size(), '\0');
  // A user block of 512 bytes, or twice that, and so on, may come first.
  for (int64_t offset = 0; offset <= last && bytes != signature; offset = std::max<int64_t>(2 * offset, 512)) {
    opened.read(offset, std::as_writable_bytes(std::span(bytes)));
  }
  return bytes == signature;
}

Handle access_without_locks(std::string_view what) {
  const auto held = lock();
  Handle access(H5Pcreate(H5P_FILE_ACCESS), what);
  check(H5Pset_file_locking(access.id(), false, true), what);
  return access;
}

Handle open_read_only(const std::filesystem::path& file) {
  const auto held = lock();
  register_lzf_filter();
  const std::string what = fmt::format("{}: cannot be read as HDF5", file.string());
  return {H5Fopen(file.c_str(), H5F_ACC_RDONLY, access_without_locks(what).id()), what};
}

bool exists(const Handle& file, const std::string& name, std::string_view what) {
  const auto held = lock();
  // H5Lexists fails, rather than saying no, where a group on the way is missing.
  for (size_t end = name.find('/', 1);; end = name.find('/', end + 1)) {
    if (check(H5Lexists(file.id(), name.substr(0, end).c_str(), H5P_DEFAULT), what) == 0) return false;
    if (end == std::string::npos) return true;
  }
}

Handle open_dataset(const Handle& file, const std::string& name, std::string_view what) {
  const auto held = lock();
  return {H5Dopen2(file.id(), name.c_str(), H5P_DEFAULT), what};
}

Shape shape_of(const Handle& dataset, std::string_view what) {
  const auto held = lock();
  const Handle space(H5Dget_space(dataset.id()), what);
  std::vector<hsize_t> sizes(check(H5Sget_simple_extent_ndims(space.id()), what));
  check(H5Sget_simple_extent_dims(space.id(), sizes.data(), nullptr), what);
  return {sizes.begin(), sizes.end()};
}

Handle space_of(const Shape& shape, std::string_view what) {
  const auto held = lock();
  const std::vector<hsize_t> sizes(shape.begin(), shape.end());
  return {H5Screate_simple(static_cast<int>(sizes.size()), sizes.data(), nullptr), what};
}

Box select_box(const Handle& dataset, const Shape& start, const Shape& sizes, std::string_view what) {
  const auto held = lock();
  Box box{space_of(sizes, what), Handle(H5Dget_space(dataset.id()), what)};
  const std::vector<hsize_t> first(start.begin(), start.end()), counts(sizes.begin(), sizes.end());
  check(H5Sselect_hyperslab(box.stored.id(), H5S_SELECT_SET, first.data(), nullptr, counts.data(), nullptr), what);
  return box;
}

}  // namespace tessera::hdf5
