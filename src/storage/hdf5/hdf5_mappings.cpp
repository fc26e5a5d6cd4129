#include "tessera/storage/hdf5_mappings.hpp"

#include <hdf5.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <set>
#include <sstream>

#include "tessera/core/error.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/storage/hdf5_storage.hpp"

namespace tessera::hdf5 {
namespace {

namespace fs = std::filesystem;

// A regular selection: on each axis, `count` blocks that start `stride` apart.
struct Slab {
  std::array<hsize_t, H5S_MAX_RANK> start{}, stride{}, count{}, block{};
  std::optional<size_t> unlimited_axis;

  void add_to(const Handle& space, std::string_view what) const {
    check(H5Sselect_hyperslab(space.id(), H5S_SELECT_OR, start.data(), stride.data(), count.data(), block.data()),
          what);
  }
};

std::optional<Slab> slab_of(const Handle& selection, std::string_view what) {
  const hid_t id = selection.id();
  if (H5Sget_select_type(id) != H5S_SEL_HYPERSLABS || check(H5Sis_regular_hyperslab(id), what) == 0) return {};
  Slab slab;
  check(H5Sget_regular_hyperslab(id, slab.start.data(), slab.stride.data(), slab.count.data(), slab.block.data()),
        what);
  for (size_t axis = 0; axis < slab.count.size(); ++axis) {
    if (slab.count[axis] == H5S_UNLIMITED || slab.block[axis] == H5S_UNLIMITED) slab.unlimited_axis = axis;
  }
  return slab;
}

std::optional<size_t> unlimited_axis_of(const Handle& selection, std::string_view what) {
  return slab_of(selection, what).value_or(Slab{}).unlimited_axis;
}

// How many of the slab's positions on the unlimited axis lie below `end`.
hsize_t positions_below(const Slab& slab, size_t axis, hsize_t end) {
  const hsize_t length = end - std::min(end, slab.start[axis]);
  if (slab.block[axis] == H5S_UNLIMITED) return length;
  return length / slab.stride[axis] * slab.block[axis] + std::min(length % slab.stride[axis], slab.block[axis]);
}

// The first `positions` on the unlimited axis, in a space like `model`.
Handle cut_slab(Slab slab, size_t axis, hsize_t positions, const Handle& model, std::string_view what) {
  Handle space(H5Scopy(model.id()), what);
  check(H5Sselect_none(space.id()), what);
  const hsize_t whole_blocks = positions / slab.block[axis];
  slab.count[axis] = whole_blocks;
  if (whole_blocks > 0) slab.add_to(space, what);
  slab.start[axis] += whole_blocks * slab.stride[axis];
  slab.count[axis] = 1;
  slab.block[axis] = positions % slab.block[axis];
  if (slab.block[axis] > 0) slab.add_to(space, what);
  return space;
}

Handle select_corner(const Shape& shape, const Shape& sizes, std::string_view what) {
  Handle space = space_of(shape, what);
  const std::vector<hsize_t> start(shape.size()), counts(sizes.begin(), sizes.end());
  if (!shape.empty()) {
    check(H5Sselect_hyperslab(space.id(), H5S_SELECT_SET, start.data(), nullptr, counts.data(), nullptr), what);
  }
  return space;
}

void add_block_rows(const Handle& selection, std::vector<Range>& runs, std::string_view what) {
  const int64_t rank = check(H5Sget_simple_extent_ndims(selection.id()), what);
  const int64_t blocks = check(H5Sget_select_hyper_nblocks(selection.id()), what);
  std::vector<hsize_t> corners(blocks * 2 * rank);
  check(H5Sget_select_hyper_blocklist(selection.id(), 0, blocks, corners.data()), what);
  for (size_t first = 0; first < corners.size(); first += 2 * rank) {
    runs.push_back({static_cast<int64_t>(corners[first]), static_cast<int64_t>(corners[first + rank] + 1)});
  }
}

// In a source's name, %b is its number in a series, and %% a percent sign.
std::string spell_out(const std::string& pattern, int64_t number) {
  std::string name;
  for (size_t index = 0; index < pattern.size(); ++index) {
    if (pattern[index] == '%' && pattern[++index] == 'b') {
      name += std::to_string(number);
    } else {
      name += pattern[index];
    }
  }
  return name;
}

SourceName member_of(const SourceName& pattern, int64_t number) {
  return {spell_out(pattern.file, number), spell_out(pattern.dataset, number)};
}

}  // namespace

Mappings::Mappings(const Handle& dataset, const Handle& creation, std::string what)
    : what_(std::move(what)), file_(file_of(dataset, what_)) {
  size_t count = 0;
  check(H5Pget_virtual_count(creation.id(), &count), what_);
  // Asked for the shape, HDF5 would open all unlimited sources at once, and take those that it cannot for empty.
  const Handle space(count > 0 ? H5Pget_virtual_vspace(creation.id(), 0) : H5Dget_space(dataset.id()), what_);
  std::vector<hsize_t> sizes(check(H5Sget_simple_extent_ndims(space.id()), what_));
  check(H5Sget_simple_extent_dims(space.id(), sizes.data(), nullptr), what_);
  shape_.assign(sizes.begin(), sizes.end());
  std::set<size_t> unlimited_axes;
  for (size_t index = 0; index < count; ++index) {
    const auto name = [&](const auto& get) {
      std::string text(check(get(creation.id(), index, nullptr, 0), what_), '\0');
      check(get(creation.id(), index, text.data(), text.size() + 1), what_);
      return text;
    };
    const SourceName pattern{name(H5Pget_virtual_filename), name(H5Pget_virtual_dsetname)};
    Handle in_virtual(H5Pget_virtual_vspace(creation.id(), index), what_);
    if (H5Sget_select_type(in_virtual.id()) == H5S_SEL_NONE) continue;
    Handle in_source(H5Pget_virtual_srcspace(creation.id(), index), what_);
    if (const auto axis = unlimited_axis_of(in_virtual, what_)) {
      unlimited_axes.insert(*axis);
      add_unlimited(pattern, in_virtual, in_source);
    } else {
      const bool whole = H5Sget_select_type(in_virtual.id()) == H5S_SEL_ALL;
      add(member_of(pattern, 0), whole ? select_corner(shape_, shape_, what_) : std::move(in_virtual),
          std::move(in_source));
    }
  }
  for (const size_t axis : unlimited_axes) {
    shape_[axis] = 0;
    for (const Mapping& mapping : mappings_) {
      const Bounds bounds = bounds_of(mapping.in_virtual, what_);
      shape_[axis] = std::max(shape_[axis], bounds.start[axis] + bounds.sizes[axis]);
    }
  }
  const Handle extent = space_of(shape_, what_);
  for (const Mapping& mapping : mappings_) check(H5Sextent_copy(mapping.in_virtual.id(), extent.id()), what_);
}

void Mappings::add(SourceName source, Handle in_virtual, Handle in_source) {
  if (check(H5Sget_select_npoints(in_virtual.id()), what_) == 0) return;
  const auto [start, sizes] = bounds_of(in_virtual, what_);
  const Range rows = start.empty() ? Range{0, 1} : Range{start[0], start[0] + sizes[0]};
  mappings_.push_back({std::move(source), std::move(in_virtual), std::move(in_source), rows});
  heartbeat();
}

void Mappings::add_unlimited(const SourceName& pattern, const Handle& in_virtual, const Handle& in_source) {
  Slab slab = slab_of(in_virtual, what_).value_or(Slab{});
  const size_t axis = slab.unlimited_axis.value_or(0);
  const Slab from = slab_of(in_source, what_).value_or(Slab{});
  const SourceName first = member_of(pattern, 0);
  const Shape source_shape = shape_of(open_dataset(open_file(first), first.dataset, what_), what_);
  if (const auto source_axis = from.unlimited_axis) {
    const hsize_t end = *source_axis < source_shape.size() ? source_shape[*source_axis] : 0;
    const hsize_t positions = positions_below(from, *source_axis, end);
    add(first, cut_slab(slab, axis, positions, in_virtual, what_),
        cut_slab(from, *source_axis, positions, in_source, what_));
    return;
  }
  int64_t length = 0;
  for (; has_source(member_of(pattern, length)); ++length, slab.start[axis] += slab.stride[axis]) {
    add(member_of(pattern, length), cut_slab(slab, axis, slab.block[axis], in_virtual, what_),
        Handle(H5Scopy(in_source.id()), what_));
  }
  series_.push_back({pattern, length});
}

// In the order in which HDF5 looks. Empty if there is none.
fs::path Mappings::find(const std::string& source) const {
  if (source == ".") return file_;
  std::error_code ignored;
  fs::path name = source;
  if (name.is_absolute()) {
    if (fs::exists(name, ignored)) return name;
    name = name.filename();
  }
  const char* variable = std::getenv("HDF5_VDS_PREFIX");  // NOLINT(concurrency-mt-unsafe)
  std::istringstream prefixes(variable != nullptr ? variable : "");
  std::vector<fs::path> folders;
  for (std::string prefix; std::getline(prefixes, prefix, ':');) {
    if (!prefix.empty()) folders.push_back(expand_origin(prefix, file_));
  }
  folders.insert(folders.end(), {file_.parent_path(), fs::path()});
  for (const fs::path& folder : folders) {
    if (fs::exists(folder / name, ignored)) return folder / name;
  }
  const fs::path beside_target = fs::canonical(file_, ignored).parent_path() / name;
  return fs::exists(beside_target, ignored) ? beside_target : fs::path();
}

bool Mappings::has_source(const SourceName& source) const {
  const fs::path file = find(source.file);
  return !file.empty() && exists(open_read_only(file), source.dataset, what_);
}

fs::path Mappings::locate(const SourceName& source) const {
  fs::path file = find(source.file);
  if (file.empty()) {
    refuse("{} is a virtual dataset, and its source {} does not exist; put it beside {}, or in HDF5_VDS_PREFIX", what_,
           source.file, file_.string());
  }
  return file;
}

Handle Mappings::open_file(const SourceName& source) const {
  const fs::path path = locate(source);
  try {
    Handle file = open_read_only(path);
    if (!exists(file, source.dataset, path.string())) refuse("{} has no dataset {}", path.string(), source.dataset);
    return file;
  } catch (const Error& error) {
    refuse("{} is a virtual dataset, and its source {}", what_, error.what());
  }
}

Handle Mappings::select_in_source(const Mapping& mapping, const Shape& shape) const {
  const int64_t elements = check(H5Sget_select_npoints(mapping.in_virtual.id()), what_);
  if (H5Sget_select_type(mapping.in_source.id()) == H5S_SEL_ALL) {
    if (element_count(shape) == elements) return select_corner(shape, shape, what_);
    // A source may have gained rows since it was mapped.
    const Shape sizes = bounds_of(mapping.in_virtual, what_).sizes;
    if (element_count(shape) > elements && element_count(sizes) == elements && sizes.size() == shape.size() &&
        std::equal(sizes.begin() + 1, sizes.end(), shape.begin() + 1)) {
      return select_corner(shape, sizes, what_);
    }
  } else if (H5Sget_simple_extent_ndims(mapping.in_source.id()) == std::ssize(shape)) {
    Handle selection(H5Scopy(mapping.in_source.id()), what_);
    check(H5Sextent_copy(selection.id(), space_of(shape, what_).id()), what_);
    if (check(H5Sselect_valid(selection.id()), what_) > 0) return selection;
  }
  refuse(
      "{} is a virtual dataset, and its source {}: {} has shape {}, which does not fit the {} values that rows {} to "
      "{} "
      "take from it; complete the source, or make the virtual dataset again",
      what_, mapping.source.file, mapping.source.dataset, describe(shape), elements, mapping.rows.begin,
      mapping.rows.end - 1);
}

void Mappings::require_unbroken_series() const {
  constexpr int64_t widest_gap = 1000;
  for (const auto& [pattern, length] : series_) {
    for (int64_t number = length + 1; number <= length + widest_gap; ++number) {
      if (has_source(member_of(pattern, number))) open_file(member_of(pattern, length));
    }
  }
}

std::optional<int64_t> Mappings::first_unmapped_row() const {
  if (shape_.empty()) return std::nullopt;
  std::vector<Range> runs;
  for (const Mapping& mapping : mappings_) {
    const std::optional<Slab> slab = slab_of(mapping.in_virtual, what_);
    if (!slab) {
      add_block_rows(mapping.in_virtual, runs, what_);
    } else if (slab->count[0] == 1 || slab->stride[0] == slab->block[0]) {
      runs.push_back(mapping.rows);
    } else {
      for (int64_t row = mapping.rows.begin; row < mapping.rows.end; row += static_cast<int64_t>(slab->stride[0])) {
        runs.push_back({row, row + static_cast<int64_t>(slab->block[0])});
      }
    }
  }
  std::ranges::sort(runs, {}, &Range::begin);
  int64_t covered = 0;
  for (const Range run : runs) {
    if (run.begin > covered) break;
    covered = std::max(covered, run.end);
  }
  return covered < shape_.front() ? std::optional(covered) : std::nullopt;
}

int64_t Mappings::mapped_elements() const {
  int64_t elements = 0;
  for (const Mapping& mapping : mappings_) elements += check(H5Sget_select_npoints(mapping.in_virtual.id()), what_);
  return elements;
}

}  // namespace tessera::hdf5
