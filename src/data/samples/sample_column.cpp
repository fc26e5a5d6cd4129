#include "sample_column.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <hdf5.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "tessera/core/arithmetic.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/units.hpp"

namespace tessera {
namespace {

using hdf5::Handle;

// Consecutive rows are read this much at a time, unless their chunks hold more.
constexpr int64_t piece_bytes = 4 * MiB;
// A row is held whole, as doubles.
constexpr int64_t largest_row = int64_t{1} << 31;

// Moves `index` on by `step` in row-major order; false once it has passed the end.
bool advance(Shape& index, const Shape& step, const Shape& end) {
  for (size_t axis = index.size(); axis-- > 0;) {
    index[axis] += step[axis];
    if (index[axis] < end[axis]) return true;
    index[axis] = 0;
  }
  return false;
}

// Where in an array of `shape` each innermost line of a box starts.
std::vector<int64_t> line_offsets(const Shape& shape, const Shape& origin, const Shape& extent) {
  std::vector<int64_t> offsets{0};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t lines = axis + 1 < shape.size() ? extent[axis] : 1;
    std::vector<int64_t> longer;
    for (const int64_t offset : offsets) {
      for (int64_t line = 0; line < lines; ++line) longer.push_back(offset * shape[axis] + origin[axis] + line);
    }
    offsets = std::move(longer);
  }
  return offsets;
}

bool consecutive(std::span<const int64_t> rows) { return rows.back() - rows.front() + 1 == std::ssize(rows); }

}  // namespace

SampleColumn::SampleColumn(const Handle& file, const std::string& path, const std::string& name, hdf5::Reading reading)
    : array_(std::make_unique<hdf5::Array>(file, path, name, reading)) {
  const std::string& what = array_->what();
  const Shape& shape = array_->shape();
  if (shape.empty()) refuse("{} is a single value; its first axis must count the samples", what);
  if (std::ranges::min(shape) <= 0) refuse("{} is empty: its shape is {}", what, describe(shape));
  rows_ = shape.front();
  row_shape_.assign(shape.begin() + 1, shape.end());
  const double elements = std::accumulate(row_shape_.begin(), row_shape_.end(), 1.0, std::multiplies<>());
  if (elements >= largest_row) {
    refuse("{} has shape {}; one sample must have fewer than {} values", what, describe(shape), largest_row);
  }
  row_bytes_ = element_count(row_shape_) * array_->value_bytes();
}

bool SampleColumn::suits(const Handle& dataset, const std::string& what) {
  const auto held = hdf5::lock();
  if (!hdf5::is_numeric(Handle(H5Dget_type(dataset.id()), what)) || hdf5::is_bare_dimension(dataset, what))
    return false;
  const Handle creation(H5Dget_create_plist(dataset.id()), what);
  const bool is_virtual = H5Pget_layout(creation.id()) == H5D_VIRTUAL;
  const Shape shape = is_virtual ? hdf5::Mappings(dataset, creation, what).shape() : hdf5::shape_of(dataset, what);
  return !shape.empty() && std::ranges::min(shape) > 0;
}

std::string SampleColumn::type_name() const {
  const auto held = hdf5::lock();
  return hdf5::name_of_type(array_->type());
}

RawRows SampleColumn::read_all() const { return read_range(0, rows_); }

void SampleColumn::read(std::span<const int64_t> rows,
                        const std::function<bool(size_t, std::span<const double>)>& use) const {
  std::vector<double> values(element_count(row_shape_));
  for (size_t done = 0; done < rows.size();) {
    const auto count = static_cast<int64_t>(piece_size(rows.subspan(done)));
    const RawRows piece = read_piece(rows.subspan(done, count));
    for (int64_t row = 0; row < count; ++row) {
      piece.decode(row, values);
      if (!use(done++, values)) return;
    }
  }
}

// All the rows that share the first one's chunks, and more for as long as they are consecutive.
size_t SampleColumn::piece_size(std::span<const int64_t> rows) const {
  const Shape& chunk = array_->storage().chunk;
  const int64_t chunk_rows = chunk.empty() ? 1 : chunk.front();
  const auto through_chunks_of = [&](size_t index) {
    const int64_t end = round_up(rows[index] + 1, chunk_rows);
    while (index < rows.size() && rows[index] < end) ++index;
    return index;
  };
  size_t size = through_chunks_of(0);
  while (size < rows.size()) {
    const size_t more = through_chunks_of(size);
    if (!consecutive(rows.first(more)) || static_cast<int64_t>(more) * row_bytes_ > piece_bytes) break;
    size = more;
  }
  return size;
}

// Scattered rows are picked from one chunk at a time: all the chunks of a row may be too much to hold, and HDF5 maps
// an irregular selection element by element.
RawRows SampleColumn::read_piece(std::span<const int64_t> rows) const {
  if (consecutive(rows)) return read_range(rows.front(), std::ssize(rows));
  RawRows piece{std::vector<std::byte>(rows.size() * row_bytes_), row_bytes_, array_->decoder()};
  const int64_t width = row_bytes_ / element_count(row_shape_);
  const int64_t spanned = rows.back() - rows.front() + 1;
  const Shape chunk(array_->storage().chunk.begin() + 1, array_->storage().chunk.end());
  Shape origin(chunk.size());
  Shape extent(chunk.size());
  std::vector<std::byte> box;
  do {
    for (size_t axis = 0; axis < chunk.size(); ++axis) {
      extent[axis] = std::min(chunk[axis], row_shape_[axis] - origin[axis]);
    }
    const int64_t box_row_bytes = element_count(extent) * width;
    box.resize(spanned * box_row_bytes);
    read_box(rows.front(), spanned, origin, extent, box.data());
    const int64_t line_bytes = (extent.empty() ? 1 : extent.back()) * width;
    const std::vector<int64_t> lines = line_offsets(row_shape_, origin, extent);
    for (int64_t index = 0; index < std::ssize(rows); ++index) {
      const std::byte* from = box.data() + (rows[index] - rows.front()) * box_row_bytes;
      for (const int64_t line : lines) {
        std::memcpy(piece.bytes.data() + index * row_bytes_ + line * width, from, line_bytes);
        from += line_bytes;
      }
    }
  } while (advance(origin, chunk, row_shape_));
  return piece;
}

RawRows SampleColumn::read_range(int64_t first, int64_t count) const {
  RawRows range{std::vector<std::byte>(count * row_bytes_), row_bytes_, array_->decoder()};
  read_box(first, count, Shape(row_shape_.size()), row_shape_, range.bytes.data());
  return range;
}

void SampleColumn::read_box(int64_t first, int64_t count, const Shape& origin, const Shape& extent,
                            std::byte* to) const {
  Shape start{first}, sizes{count};
  start.insert(start.end(), origin.begin(), origin.end());
  sizes.insert(sizes.end(), extent.begin(), extent.end());
  array_->read_bytes(start, sizes, to);
}

std::vector<std::string> dataset_names(const hdf5::Handle& file, const std::string& path) {
  const auto held = hdf5::lock();
  std::vector<std::string> names;
  const auto add = [](hid_t root, const char* name, const H5L_info_t* /*link*/, void* found) -> herr_t {
    const hid_t dataset = H5Dopen2(root, name, H5P_DEFAULT);
    if (dataset < 0) return 0;
    static_cast<std::vector<std::string>*>(found)->push_back(fmt::format("/{}", name));
    return H5Dclose(dataset);
  };
  hdf5::check(H5Lvisit(file.id(), H5_INDEX_NAME, H5_ITER_INC, add, &names), path);
  return names;
}

void require_dataset(const hdf5::Handle& file, const std::string& path, const std::string& name, const char* key) {
  if (!name.empty() && hdf5::exists(file, name, path)) return;
  constexpr size_t most_shown = 20;
  std::vector<std::string> names = dataset_names(file, path);
  if (names.size() > most_shown) {
    names.resize(most_shown);
    names.emplace_back("...");
  }
  refuse("{}: has no dataset {}, which {} names; it has {}", path, name, key,
         names.empty() ? "none" : fmt::format("{}", fmt::join(names, ", ")));
}

void require_same_length(const std::string& path, const std::string& name, int64_t rows, const std::string& other_name,
                         int64_t other_rows) {
  if (rows == other_rows) return;
  refuse("{}: {} has {} samples but {} has {}; the first axis of each dataset must count the same samples", path, name,
         rows, other_name, other_rows);
}

std::string element_place(const std::string& path, const std::string& name, const Shape& row_shape, int64_t row,
                          int64_t offset) {
  Shape index(row_shape.size() + 1, row);
  for (size_t axis = row_shape.size(); axis > 0; --axis) {
    index[axis] = offset % row_shape[axis - 1];
    offset /= row_shape[axis - 1];
  }
  return fmt::format("{}: {}[{}]", path, name, fmt::join(index, ", "));
}

std::string describe_first_non_finite(std::span<const double> values, const std::string& path, const std::string& name,
                                      const Shape& row_shape, int64_t row) {
  const auto bad = std::ranges::find_if(values, [](double value) { return !std::isfinite(value); });
  if (bad == values.end()) return {};
  return fmt::format("{} is {}; every value must be finite, so replace it or drop sample {}",
                     element_place(path, name, row_shape, row, bad - values.begin()), hdf5::describe_non_finite(*bad),
                     row);
}

void require_finite(std::span<const double> values, const std::string& path, const std::string& name,
                    const Shape& row_shape, int64_t row) {
  const std::string fault = describe_first_non_finite(values, path, name, row_shape, row);
  if (!fault.empty()) refuse("{}", fault);
}

}  // namespace tessera
