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

// The offsets of a box's elements under these strides, in row-major order.
std::vector<int64_t> offsets_of(const Shape& extent, const Shape& strides) {
  std::vector<int64_t> offsets{0};
  for (size_t axis = 0; axis < extent.size(); ++axis) {
    std::vector<int64_t> longer;
    for (const int64_t offset : offsets) {
      for (int64_t index = 0; index < extent[axis]; ++index) longer.push_back(offset + index * strides[axis]);
    }
    offsets = std::move(longer);
  }
  return offsets;
}

Shape strides_of(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

int place_of_letter(const std::string& letters, char letter) {
  return letters.find(letter) == std::string::npos ? -1 : static_cast<int>(letters.find(letter));
}

bool consecutive(std::span<const int64_t> rows) { return rows.back() - rows.front() + 1 == std::ssize(rows); }

}  // namespace

Shape RowAxes::row_shape() const {
  Shape sizes;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (!counts_rows(axis)) sizes.push_back(shape[axis]);
  }
  return sizes;
}

RowAxes RowAxes::cut(int64_t step, int64_t parts, int64_t index) const {
  RowAxes box{shape, n, t, Shape(shape.size())};
  int64_t own = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (counts_rows(axis)) continue;
    if (own == step && shape[axis] > 1) box.origin[axis] = index * (box.shape[axis] /= parts);
    own *= shape[axis];
  }
  return box;
}

Shape RowAxes::index_of(int64_t row, int64_t offset) const {
  Shape index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (counts_rows(axis)) {
      index[axis] = static_cast<int>(axis) == n ? row / frames() : row % frames();
    } else {
      index[axis] = offset % shape[axis] + (origin.empty() ? 0 : origin[axis]);
      offset /= shape[axis];
    }
  }
  return index;
}

SampleColumn::SampleColumn(const Handle& file, const std::string& path, const std::string& name, hdf5::Reading reading,
                           const std::optional<std::string>& letters)
    : array_(std::make_unique<hdf5::Array>(file, path, name, reading)), axes_{array_->shape(), 0} {
  const std::string& what = array_->what();
  const Shape& shape = array_->shape();
  if (letters) {
    if (letters->size() != shape.size())
      refuse("{} has shape {}, but data.axes gives it the {} letters '{}'", what, describe(shape), letters->size(),
             *letters);
    axes_ = {shape, place_of_letter(*letters, 'n'), place_of_letter(*letters, 't')};
  } else if (shape.empty()) {
    refuse("{} is a single value; its first axis must count the samples, unless data.axes has the entry {}:", what,
           name);
  }
  if (std::ranges::count(shape, 0) > 0) refuse("{} is empty: its shape is {}", what, describe(shape));
  row_shape_ = axes_.row_shape();
  const double elements = std::accumulate(row_shape_.begin(), row_shape_.end(), 1.0, std::multiplies<>());
  if (elements >= largest_row) {
    refuse("{} has shape {}; one sample must have fewer than {} values", what, describe(shape), largest_row);
  }
  row_bytes_ = element_count(row_shape_) * array_->value_bytes();
  checked_multiply(axes_.trajectories(), axes_.frames());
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

RawRows SampleColumn::read_all() const {
  std::vector<int64_t> all(rows());
  std::iota(all.begin(), all.end(), 0);
  return read_piece(all);
}

void SampleColumn::read_middle(int64_t row, int64_t limit, std::vector<double>& values) const {
  Shape own = row_shape_;
  while (element_count(own) > limit) *std::ranges::max_element(own) /= 2;
  Shape start = axes_.index_of(row, 0), sizes(start.size(), 1);
  for (size_t axis = 0, next = 0; axis < sizes.size(); ++axis) {
    if (axes_.counts_rows(axis)) continue;
    sizes[axis] = own[next++];
    start[axis] = (axes_.shape[axis] - sizes[axis]) / 2;
  }
  values.resize(values.size() + element_count(sizes));
  array_->read(start, sizes, std::span(values).last(element_count(sizes)));
}

void SampleColumn::read_box(const RowAxes& box, int64_t row, std::span<double> values) const {
  Shape sizes = box.shape;
  for (size_t axis = 0; axis < sizes.size(); ++axis) sizes[axis] = box.counts_rows(axis) ? 1 : sizes[axis];
  array_->read(box.index_of(row, 0), sizes, values);
}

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
  const auto along = [&](int axis) { return chunk.empty() || axis < 0 ? 1 : chunk[axis]; };
  const int64_t frames = axes_.frames();
  const auto through_chunks_of = [&](size_t index) {
    const int64_t trajectory = rows[index] / frames, frame = rows[index] % frames;
    const int64_t end = along(axes_.n) > 1
                            ? round_up(trajectory + 1, along(axes_.n)) * frames
                            : trajectory * frames + std::min(round_up(frame + 1, along(axes_.t)), frames);
    while (index < rows.size() && rows[index] < end) ++index;
    return index;
  };
  size_t size = through_chunks_of(0);
  while (size < rows.size()) {
    const size_t more = through_chunks_of(size);
    const bool in_one_box = frames == 1 || rows[0] / frames == rows[more - 1] / frames;
    if (!consecutive(rows.first(more)) || !in_one_box || static_cast<int64_t>(more) * row_bytes_ > piece_bytes) break;
    size = more;
  }
  return size;
}

// Scattered rows are picked from one chunk at a time: all the chunks of a row may be too much to hold, and HDF5 maps
// an irregular selection element by element.
RawRows SampleColumn::read_piece(std::span<const int64_t> rows) const {
  RawRows piece{std::vector<std::byte>(rows.size() * row_bytes_), row_bytes_, array_->decoder()};
  Shape first(axes_.shape.size()), end = axes_.shape;
  if (axes_.n >= 0) first[axes_.n] = rows.front() / axes_.frames(), end[axes_.n] = rows.back() / axes_.frames() + 1;
  if (axes_.t >= 0) {
    const auto [least, most] = std::ranges::minmax(rows, {}, [&](int64_t row) { return row % axes_.frames(); });
    first[axes_.t] = least % axes_.frames(), end[axes_.t] = most % axes_.frames() + 1;
  }
  Shape sizes = end;
  std::ranges::transform(end, first, sizes.begin(), std::minus());
  const bool rows_lead = axes_.n <= 0 && axes_.t <= axes_.n + 1 && (axes_.t != 0 || axes_.n < 0);
  if (rows.size() == 1 || (rows_lead && element_count(sizes) == std::ssize(rows) * element_count(row_shape_))) {
    array_->read_bytes(first, sizes, piece.bytes.data());
    return piece;
  }
  const Shape tile = array_->storage().chunk.empty() ? end : array_->storage().chunk;
  Shape corner(tile.size()), span(tile.size()), start(tile.size());
  for (size_t axis = 0; axis < tile.size(); ++axis) span[axis] = end[axis] - first[axis] / tile[axis] * tile[axis];
  do {
    for (size_t axis = 0; axis < tile.size(); ++axis) {
      const int64_t edge = end[axis] - span[axis] + corner[axis];
      start[axis] = std::max(edge, first[axis]);
      sizes[axis] = std::min(edge + tile[axis], end[axis]) - start[axis];
    }
    pick_rows(start, sizes, rows, piece);
  } while (advance(corner, tile, span));
  return piece;
}

// Reads the box if any of the rows passes through it, and copies their parts.
void SampleColumn::pick_rows(const Shape& start, const Shape& sizes, std::span<const int64_t> rows,
                             RawRows& piece) const {
  const Shape box_strides = strides_of(sizes), row_strides = strides_of(row_shape_);
  const auto range_of = [&](int axis) {
    return axis < 0 ? Range{0, 1} : Range{start[axis], start[axis] + sizes[axis]};
  };
  const auto stride_of = [&](int axis) { return axis < 0 ? 0 : box_strides[axis]; };
  const Range trajectories = range_of(axes_.n), frames = range_of(axes_.t);
  std::vector<std::pair<int64_t, int64_t>> picked;  // The index into `rows`, and where the row starts in the box.
  for (int64_t trajectory = trajectories.begin; trajectory < trajectories.end; ++trajectory) {
    const int64_t origin = trajectory * axes_.frames();
    for (auto row = std::ranges::lower_bound(rows, origin + frames.begin);
         row != rows.end() && *row < origin + frames.end; ++row)
      picked.emplace_back(row - rows.begin(), (trajectory - trajectories.begin) * stride_of(axes_.n) +
                                                  (*row - origin - frames.begin) * stride_of(axes_.t));
  }
  if (picked.empty()) return;

  Shape extent, from_strides;
  int64_t corner = 0;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (axes_.counts_rows(axis)) continue;
    corner += start[axis] * row_strides[extent.size()];
    extent.push_back(sizes[axis]);
    from_strides.push_back(box_strides[axis]);
  }
  const int64_t width = array_->value_bytes(),
                line = axes_.counts_rows(sizes.size() - 1) ? 1 : std::exchange(extent.back(), 1);
  const std::vector<int64_t> from = offsets_of(extent, from_strides), to = offsets_of(extent, row_strides);
  std::vector<std::byte> box(element_count(sizes) * width);
  array_->read_bytes(start, sizes, box.data());
  for (const auto& [index, offset] : picked) {
    for (size_t number = 0; number < from.size(); ++number)
      std::memcpy(&piece.bytes[index * row_bytes_ + (corner + to[number]) * width],
                  &box[(offset + from[number]) * width], line * width);
  }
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

std::string element_place(const std::string& path, const std::string& name, const Shape& index) {
  return fmt::format("{}: {}[{}]", path, name, fmt::join(index, ", "));
}

std::string describe_first_bad(std::span<const double> values, const std::string& path, const std::string& name,
                               const RowAxes& axes, int64_t row) {
  const auto bad = std::ranges::find_if(
      values, [](double value) { return !std::isfinite(value) && !hdf5::is_declared_missing(value); });
  if (bad == values.end()) return {};
  return fmt::format("{} is {}; every value must be finite, so replace it or drop its sample{}",
                     element_place(path, name, axes.index_of(row, bad - values.begin())),
                     hdf5::describe_non_finite(*bad),
                     hdf5::describe_non_finite(*bad) == "NaN"
                         ? ". If NaN marks missing values, give the dataset the attribute _FillValue = NaN"
                         : "");
}

}  // namespace tessera
