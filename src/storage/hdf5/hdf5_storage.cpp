#include "tessera/storage/hdf5_storage.hpp"

#include <hdf5.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "tessera/core/arithmetic.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/progress.hpp"

namespace tessera::hdf5 {
namespace {

namespace fs = std::filesystem;

using Position = std::array<hsize_t, H5S_MAX_RANK>;

bool has_chunk(const Handle& dataset, const Position& start) {
  hsize_t bytes = 0;
  return H5Dget_chunk_storage_size(dataset.id(), start.data(), &bytes) >= 0 && bytes > 0;
}

// Empty unless the dataset is chunked.
Shape chunk_of(const Handle& creation, std::string_view what) {
  if (check(H5Pget_layout(creation.id()), what) != H5D_CHUNKED) return {};
  Position chunk{};
  const int rank = check(H5Pget_chunk(creation.id(), H5S_MAX_RANK, chunk.data()), what);
  return {chunk.begin(), chunk.begin() + rank};
}

// A dataset's chunks, numbered in row-major order. There are none unless it is chunked.
class ChunkGrid {
 public:
  ChunkGrid(const Handle& dataset, std::string_view what)
      : chunk_(chunk_of(Handle(H5Dget_create_plist(dataset.id()), what), what)), counts_(shape_of(dataset, what)) {
    for (size_t axis = 0; axis < chunk_.size(); ++axis) counts_[axis] = ceil_divide(counts_[axis], chunk_[axis]);
  }

  int64_t size() const { return chunk_.empty() ? 0 : element_count(counts_); }

  Position start_of(int64_t number) const {
    Position start{};
    for (size_t axis = chunk_.size(); axis-- > 0; number /= counts_[axis]) {
      start.at(axis) = number % counts_[axis] * chunk_[axis];
    }
    return start;
  }

 private:
  Shape chunk_, counts_;
};

bool has_filters(const Handle& creation, std::string_view what) {
  const int filters = check(H5Pget_nfilters(creation.id()), what);
  for (int index = 0; index < filters; ++index) {
    std::array<char, 64> name{};
    const H5Z_filter_t filter = check(
        H5Pget_filter2(creation.id(), index, nullptr, nullptr, nullptr, name.size() - 1, name.data(), nullptr), what);
    if (H5Zfilter_avail(filter) <= 0) {
      refuse(
          "{} is compressed with filter {} '{}', which this HDF5 library lacks; use gzip, lzf or no compression, or "
          "put the filter's plug-in in HDF5_PLUGIN_PATH",
          what, filter, name.data());
    }
  }
  return filters > 0;
}

}  // namespace

Storage readable_storage(const Handle& creation, std::string_view what) {
  if (check(H5Pget_layout(creation.id()), what) != H5D_CHUNKED) return {};
  return {chunk_of(creation, what), has_filters(creation, what)};
}

bool was_never_written(const Handle& dataset, const Handle& creation, std::string_view what) {
  const H5D_layout_t layout = check(H5Pget_layout(creation.id()), what);
  if (layout == H5D_CHUNKED) return !has_chunk(dataset, {}) && H5Dget_storage_size(dataset.id()) == 0;
  if (layout != H5D_CONTIGUOUS || check(H5Pget_external_count(creation.id()), what) > 0) return false;
  H5D_space_status_t status{};
  check(H5Dget_space_status(dataset.id(), &status), what);
  return status == H5D_SPACE_STATUS_NOT_ALLOCATED;
}

fs::path file_of(const Handle& dataset, std::string_view what) {
  std::string name(check(H5Fget_name(dataset.id(), nullptr, 0), what), '\0');
  check(H5Fget_name(dataset.id(), name.data(), name.size() + 1), what);
  return name;
}

fs::path expand_origin(const std::string& prefix, const fs::path& file) {
  constexpr std::string_view origin = "${ORIGIN}";
  if (!prefix.starts_with(origin)) return prefix;
  return fs::absolute(file).parent_path().string() + "/" + prefix.substr(origin.size());
}

std::vector<fs::path> external_files(const Handle& dataset, const Handle& creation, std::string_view what) {
  const int count = check(H5Pget_external_count(creation.id()), what);
  if (count == 0) return {};
  const char* prefix = std::getenv("HDF5_EXTFILE_PREFIX");  // NOLINT(concurrency-mt-unsafe)
  const fs::path folder = expand_origin(prefix != nullptr ? prefix : "", file_of(dataset, what));
  hsize_t left = element_count(shape_of(dataset, what)) * H5Tget_size(Handle(H5Dget_type(dataset.id()), what).id());
  std::vector<fs::path> files;
  for (int index = 0; index < count && left > 0; ++index) {
    std::array<char, 4096> name{};
    off_t offset = 0;
    hsize_t size = 0;
    check(H5Pget_external(creation.id(), index, name.size() - 1, name.data(), &offset, &size), what);
    size = std::min(size, left);
    left -= size;
    const fs::path& file = files.emplace_back(folder / name.data());
    std::error_code error;
    const uintmax_t found = fs::file_size(file, error);
    if (error) {
      refuse("{} keeps its values in {}: {}. HDF5 looks in the working directory, or in HDF5_EXTFILE_PREFIX", what,
             file.string(), error.message());
    }
    if (found < offset + size) {
      refuse("{} keeps its values in {}, which has {} bytes and needs {}; copy or write that file again", what,
             file.string(), found, offset + size);
    }
  }
  return files;
}

Bounds bounds_of(const Handle& selection, std::string_view what) {
  const int rank = check(H5Sget_simple_extent_ndims(selection.id()), what);
  Position first{}, last{};
  if (rank > 0) check(H5Sget_select_bounds(selection.id(), first.data(), last.data()), what);
  Bounds bounds{{first.begin(), first.begin() + rank}, Shape(rank)};
  for (int axis = 0; axis < rank; ++axis) bounds.sizes[axis] = static_cast<int64_t>(last[axis] - first[axis] + 1);
  return bounds;
}

int64_t count_missing_chunks(const Handle& dataset, std::string_view what) {
  const auto held = lock();
  const int64_t chunks = ChunkGrid(dataset, what).size();
  if (chunks == 0) return 0;
  hsize_t written = 0;
  check(H5Dget_num_chunks(dataset.id(), Handle(H5Dget_space(dataset.id()), what).id(), &written), what);
  return chunks - static_cast<int64_t>(written);
}

std::optional<Shape> first_missing_chunk(const Handle& dataset, const Shape& chunk, const Handle& selection,
                                         std::string_view what) {
  const auto [start, sizes] = bounds_of(selection, what);
  Shape counts(chunk.size());
  for (size_t axis = 0; axis < chunk.size(); ++axis) {
    counts[axis] = ceil_divide(start[axis] + sizes[axis], chunk[axis]) - start[axis] / chunk[axis];
  }
  Position first{}, last{};
  for (int64_t number = 0, total = element_count(counts); number < total; ++number) {
    int64_t rest = number;
    for (size_t axis = chunk.size(); axis-- > 0; rest /= counts[axis]) {
      first[axis] = (start[axis] / chunk[axis] + rest % counts[axis]) * chunk[axis];
      last[axis] = first[axis] + chunk[axis] - 1;
    }
    heartbeat();
    if (has_chunk(dataset, first)) continue;
    if (check(H5Sselect_intersect_block(selection.id(), first.data(), last.data()), what) > 0) {
      return Shape(first.begin(), first.begin() + std::ssize(chunk));
    }
  }
  return std::nullopt;
}

bool seems_to_lack_chunks(const Handle& dataset, std::string_view what) {
  constexpr int64_t probes = 16;
  static int64_t left_to_count = int64_t{1} << 22;
  const ChunkGrid grid(dataset, what);
  if (grid.size() <= left_to_count) {
    left_to_count -= grid.size();
    return count_missing_chunks(dataset, what) > 0;
  }
  // From the end, which a writer that was stopped has not reached.
  for (int64_t number = grid.size() - 1; number >= 0; number -= ceil_divide(grid.size(), probes)) {
    if (!has_chunk(dataset, grid.start_of(number))) return true;
  }
  return false;
}

}  // namespace tessera::hdf5
