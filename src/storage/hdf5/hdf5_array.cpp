#include "tessera/storage/hdf5_array.hpp"

#include <fmt/ranges.h>
#include <hdf5.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <map>

#include "tessera/core/error.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/storage/open_file_allowance.hpp"

namespace tessera::hdf5 {
namespace {

constexpr int deepest_nesting = 16;

struct OpenSource {
  const Array* owner;
  SourceName name;
  std::shared_ptr<const Array> array;
};

// Of all virtual datasets, the most recently used first. HDF5's lock guards it. Closing a source may close others, so
// entries leave the list before they are destroyed.
std::list<OpenSource>& open_sources() {
  static auto* const sources = new std::list<OpenSource>;  // Never destroyed, for that reason.
  return *sources;
}

int64_t selected_count(const Handle& selection, std::string_view what) {
  return check(H5Sget_select_npoints(selection.id()), what);
}

// Room for the selected elements in their order. HDF5 is far quicker where both have one shape.
Handle dense_space(const Handle& selection, std::string_view what) {
  const Shape sizes = bounds_of(selection, what).sizes;
  const int64_t count = selected_count(selection, what);
  return space_of(!sizes.empty() && element_count(sizes) == count ? sizes : Shape{count}, what);
}

void scatter_values(std::span<const double> from, const Handle& selection, std::span<double> to,
                    std::string_view what) {
  const auto give_all = [](const void** bytes, size_t* size, void* values) -> herr_t {
    const auto& all = *static_cast<std::span<const double>*>(values);
    *bytes = all.data();
    *size = all.size_bytes();
    return 0;
  };
  check(H5Dscatter(give_all, &from, H5T_NATIVE_DOUBLE, selection.id(), to.data()), what);
}

}  // namespace

Array::Array(const Handle& file, const std::string& path, const std::string& name, Reading reading)
    : Array(file, path, name, reading, nullptr) {}

Array::Array(const Handle& file, const std::string& path, std::string name, Reading reading, const Array* parent)
    : name_(std::move(name)),
      what_(fmt::format("{}{}: {}", parent != nullptr ? parent->what_ + " is a virtual dataset, and its source " : "",
                        path, name_)),
      reading_(reading),
      depth_(parent != nullptr ? parent->depth_ + 1 : 0),
      dataset_(open_dataset(file, name_, what_)) {
  const auto held = lock();
  if (depth_ > deepest_nesting) refuse("{}: {} is a virtual dataset that is its own source", path, name_);
  type_ = Handle(H5Dget_type(dataset_.id()), what_);
  if (!is_numeric(type_)) {
    refuse("{} holds neither real numbers nor booleans; store each field as a numeric dataset of its own", what_);
  }
  if (const auto own = file_of(dataset_, what_); parent != nullptr || own != path) watch(own);
  const Handle creation(H5Dget_create_plist(dataset_.id()), what_);
  native_ = native_type_of(type_, what_);
  read_fill(creation);
  if (parent != nullptr) {
    outer_scaling_ = parent->coding_.scaling().scales() ? parent->coding_.scaling() : parent->outer_scaling_;
  }
  if (const Scaling own = coding_.scaling();
      own.scales() && outer_scaling_.scales() &&
      (own.factor != outer_scaling_.factor || own.offset != outer_scaling_.offset)) {
    refuse(
        "{} has another scale_factor or add_offset than it has itself; remove the virtual dataset's, and each source "
        "is "
        "unpacked by its own",
        what_);
  }
  if (check(H5Pget_layout(creation.id()), what_) == H5D_VIRTUAL) {
    shape_ = mappings_.emplace(dataset_, creation, what_).shape();
    native_ = native_double(what_);
    return;
  }
  shape_ = shape_of(dataset_, what_);
  storage_ = readable_storage(creation, what_);
  const bool all_fill_meant = reading_ == Reading::loss_mask && fill_set_ && gaps_meant_;
  if (element_count(shape_) > 0 && !all_fill_meant && was_never_written(dataset_, creation, what_)) {
    refuse("{} was created but never written", what_);
  }
  for (const auto& external : external_files(dataset_, creation, what_)) watch(external);
}

Array::~Array() {
  if (!mappings_) return;
  const auto held = lock();
  std::list<OpenSource> closing;
  for (auto next = open_sources().begin(); next != open_sources().end();) {
    const auto entry = next++;
    if (entry->owner == this) closing.splice(closing.end(), open_sources(), entry);
  }
}

// Settles the coding too, as each depends on the other.
void Array::read_fill(const Handle& creation) {
  H5D_fill_value_t status{};
  H5D_fill_time_t time{};
  check(H5Pfill_value_defined(creation.id(), &status), what_);
  check(H5Pget_fill_time(creation.id(), &time), what_);
  fill_set_ = status == H5D_FILL_VALUE_USER_DEFINED;
  if (fill_set_) {
    std::array<std::byte, sizeof(double)> bytes{};
    check(H5Pget_fill_value(creation.id(), native_.type.id(), bytes.data()), what_);
    native_.widen(bytes.data(), {&fill_, 1});
  }
  if (reading_ != Reading::undecoded) coding_ = Coding(dataset_, fill_, what_);
  const bool mask = reading_ == Reading::loss_mask;
  if (mask) {
    coding_.admit(0);
    coding_.admit(1);
  }
  double value = fill_;
  coding_.mark_missing({&value, 1});
  // netCDF always sets a fill value, which there marks missing data.
  const bool chosen = fill_set_ && !coding_.is_netcdf() && std::isfinite(value);
  gaps_meant_ = time != H5D_FILL_TIME_NEVER && (chosen || (mask && (fill_ == 0 || fill_ == 1)));
}

// A stamp lasts as long as the process, as files are closed and opened again.
void Array::watch(const std::filesystem::path& file) {
  static std::map<std::filesystem::path, FileStamp> stamps;
  stamps_.push_back(&stamps.try_emplace(file, file).first->second);
  stamps_.back()->require_unchanged();
}

std::shared_ptr<const Array> Array::open_source(const SourceName& source) const {
  std::list<OpenSource>& sources = open_sources();
  const auto found = std::ranges::find_if(
      sources, [&](const OpenSource& entry) { return entry.owner == this && entry.name == source; });
  if (found != sources.end()) {
    sources.splice(sources.begin(), sources, found);
    return found->array;
  }
  std::shared_ptr<const Array> array(
      new Array(mappings_->open_file(source), mappings_->locate(source).string(), source.dataset, reading_, this));
  sources.push_front({this, source, array});
  std::list<OpenSource> closing;
  if (std::ssize(sources) > open_file_allowance()) closing.splice(closing.end(), sources, std::prev(sources.end()));
  return array;
}

int64_t Array::count_missing_chunks() const {
  return storage_.chunk.empty() ? 0 : hdf5::count_missing_chunks(dataset_, what_);
}

bool Array::can_miss() const {
  const auto held = lock();
  const auto in_source = [&](const Mapping& mapping) { return open_source(mapping.source)->can_miss(); };
  return coding_.can_miss() || (mappings_ && std::ranges::any_of(mappings_->all(), in_source));
}

std::set<int64_t> Array::seams() const {
  std::set<int64_t> rows;
  if (!mappings_) return rows;
  for (const Mapping& mapping : mappings_->all()) {
    if (mapping.rows.begin > 0 && mapping.rows.begin < shape_.front()) rows.insert(mapping.rows.begin);
  }
  return rows;
}

void Array::set_chunk_cache(const Handle& file, int64_t slots, int64_t bytes) {
  const auto held = lock();
  const Handle access(H5Pcreate(H5P_DATASET_ACCESS), what_);
  check(H5Pset_chunk_cache(access.id(), slots, bytes, 0), what_);
  dataset_ = Handle();  // HDF5 sizes the cache only for a dataset that is not yet open.
  dataset_ = Handle(H5Dopen2(file.id(), name_.c_str(), access.id()), what_);
}

std::set<Scaling> Array::survey() const {
  const auto held = lock();
  std::set<Scaling> found;
  survey(select(Shape(shape_.size()), shape_), found);
  return found;
}

void Array::survey(const Handle& selection, std::set<Scaling>& found) const {
  heartbeat();
  const Scaling& own = coding_.scaling();
  if (mappings_) {
    if (!source_scalings_) survey_sources();
    for (const Scaling& inner : *source_scalings_) {
      const Scaling& applied = own.scales() ? own : inner;
      found.insert({applied.factor, applied.offset, own.other_sign || inner.other_sign});
    }
    return;
  }
  found.insert(own);
  if (storage_.chunk.empty() || gaps_meant_) return;
  if (!lacks_chunks_) lacks_chunks_ = seems_to_lack_chunks(dataset_, what_);
  if (*lacks_chunks_) require_chunks(selection);
}

void Array::survey_sources() const {
  mappings_->require_unbroken_series();
  // A fill value may pad a sample, as between a detector's modules, but it cannot stand for a whole one.
  const bool padded = gaps_meant_ && fill_set_;
  const std::optional<int64_t> row = mappings_->first_unmapped_row();
  if (row && !(padded && reading_ == Reading::loss_mask)) {
    refuse("{} is a virtual dataset, and no source covers its row {}; map every row, or make it shorter", what_, *row);
  }
  if (const int64_t mapped = mappings_->mapped_elements(); !padded && mapped < element_count(shape_)) {
    refuse(
        "{} is a virtual dataset, and its sources cover only {} of its {} values; map the others, or give it a fill "
        "value if they are padding",
        what_, mapped, element_count(shape_));
  }
  std::set<Scaling> found;
  for (const Mapping& mapping : mappings_->all()) {
    const auto source = open_source(mapping.source);
    source->survey(mappings_->select_in_source(mapping, source->shape_), found);
  }
  source_scalings_ = std::move(found);
}

void Array::require_chunks(const Handle& selection) const {
  if (const auto start = first_missing_chunk(dataset_, storage_.chunk, selection, what_)) {
    refuse("{} has a chunk at [{}] that was never written; write it or shorten the dataset{}", what_,
           fmt::join(*start, ", "),
           fill_set_ || coding_.is_netcdf() ? "" : ". If zeros are meant, create the dataset with a fill value of 0");
  }
}

Handle Array::select(const Shape& start, const Shape& sizes) const {
  Handle selection = space_of(shape_, what_);
  if (shape_.empty()) return selection;
  const std::vector<hsize_t> first(start.begin(), start.end()), counts(sizes.begin(), sizes.end());
  check(H5Sselect_hyperslab(selection.id(), H5S_SELECT_SET, first.data(), nullptr, counts.data(), nullptr), what_);
  return selection;
}

void Array::read(const Shape& start, const Shape& sizes, std::span<double> values) const {
  if (values.empty()) return;
  const auto held = lock();
  read_selection(select(start, sizes), values);
}

void Array::read_bytes(const Shape& start, const Shape& sizes, std::byte* to) const {
  const auto held = lock();
  if (!mappings_) return read_stored(select(start, sizes), to);
  std::vector<double> values(element_count(sizes));
  read(start, sizes, values);
  std::memcpy(to, values.data(), values.size() * sizeof(double));
}

void Array::read_selection(const Handle& selection, std::span<double> values) const {
  if (mappings_) {
    read_sources(selection, values);
  } else {
    std::vector<std::byte> bytes(values.size() * native_.bytes);
    read_stored(selection, bytes.data());
    native_.widen(bytes.data(), values);
  }
  coding_.mark_missing(values);
  if (!outer_scaling_.scales()) coding_.scale(values);
}

void Array::read_stored(const Handle& selection, std::byte* to) const {
  if (!storage_.chunk.empty() && !gaps_meant_) require_chunks(selection);
  const Handle memory = dense_space(selection, what_);
  // Any further call to HDF5 would clear the cause of a failure.
  const Bounds bounds = bounds_of(selection, what_);
  if (H5Dread(dataset_.id(), native_.type.id(), memory.id(), selection.id(), H5P_DEFAULT, to) < 0) {
    refuse_last_error(fmt::format("{} cannot be read from [{}] on", what_, fmt::join(bounds.start, ", ")));
  }
  for (const FileStamp* stamp : stamps_) stamp->require_unchanged();
  heartbeat();
}

void Array::read_sources(const Handle& selection, std::span<double> values) const {
  std::ranges::fill(values, gaps_meant_ && fill_set_ ? fill_ : missing(Missing::unmapped));
  const auto [start, sizes] = bounds_of(selection, what_);
  const Range rows = start.empty() ? Range{0, 1} : Range{start[0], start[0] + sizes[0]};
  const Handle memory = dense_space(selection, what_);
  const auto project = [&](const Handle& from, const Handle& to, const Handle& within) {
    return Handle(H5Sselect_project_intersection(from.id(), to.id(), within.id()), what_);
  };
  std::vector<double> part;
  for (const Mapping& mapping : mappings_->all()) {
    if (intersect(mapping.rows, rows).empty()) continue;
    const Handle in_memory = project(selection, memory, mapping.in_virtual);
    part.resize(selected_count(in_memory, what_));
    if (part.empty()) continue;
    const auto source = open_source(mapping.source);
    Handle in_source = mappings_->select_in_source(mapping, source->shape_);
    if (selected_count(in_source, what_) > std::ssize(part))
      in_source = project(mapping.in_virtual, in_source, selection);
    source->read_selection(in_source, part);
    if (!source->coding_.scaling().scales() && H5Tequal(source->type_.id(), type_.id()) <= 0) {
      round_to(type_, part, what_);
    }
    scatter_values(part, in_memory, values, what_);
  }
  for (const FileStamp* stamp : stamps_) stamp->require_unchanged();
}

}  // namespace tessera::hdf5
