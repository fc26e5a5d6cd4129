#include "sample_files.hpp"

#include <algorithm>

#include "tessera/core/arithmetic.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/progress.hpp"

namespace tessera {

SampleFiles::SampleFiles(std::span<const std::filesystem::path> files, SampleRequest request, bool vector_output)
    : request_(std::move(request)), contents_(files.size()) {
  int64_t start = 0;
  int64_t bytes = 0;
  for (const std::filesystem::path& file : files) {
    const std::string path = file.string();
    if (!hdf5::has_signature(file)) refuse("{}: is not an HDF5 file, which is what a network reads", path);
    FileStamp stamp(file);
    const std::vector<SampleColumn> columns = open(path);
    if (parts_.empty()) {
      std::vector<Field> fields;
      fields.reserve(columns.size());
      for (const std::string& name : request_.inputs) fields.push_back({name, columns[fields.size()].row_shape()});
      for (const std::string& name : request_.targets) {
        fields.push_back({name, columns[fields.size()].row_shape(), true});
      }
      layout_ = lay_out_sample(std::move(fields), request_, vector_output, path);
    }
    parts_.push_back({path, start, columns.front().rows(), std::move(stamp)});
    require_same_shapes(columns, path);
    survey(columns, path);
    start = checked_add(start, parts_.back().size);
    for (const SampleColumn& column : columns) {
      bytes = checked_add(bytes, checked_multiply(column.rows(), column.row_bytes()));
      parts_.back().seams.merge(column.array().seams());
      chunked_ = chunked_ || !column.array().storage().chunk.empty();
    }
    heartbeat();
  }
  kept_in_memory_ = bytes <= request_.memory_bytes;
}

std::vector<DataFile> SampleFiles::files() const {
  std::vector<DataFile> all;
  all.reserve(parts_.size());
  for (const Part& part : parts_) all.push_back({part.path, {part.start, part.start + part.size}, part.seams});
  return all;
}

std::vector<SampleColumn> SampleFiles::open(const std::string& path) const {
  const hdf5::Handle file = hdf5::open_read_only(path);
  std::vector<SampleColumn> columns;
  const auto add = [&](const std::vector<std::string>& names, const char* key) {
    for (const std::string& name : names) {
      require_dataset(file, path, name, key);
      columns.emplace_back(file, path, name, request_.decode ? hdf5::Reading::values : hdf5::Reading::undecoded);
    }
  };
  add(request_.inputs, "data.inputs");
  add(request_.targets, "data.targets");
  return columns;
}

void SampleFiles::require_same_shapes(const std::vector<SampleColumn>& columns, const std::string& path) const {
  for (size_t index = 0; index < columns.size(); ++index) {
    const Field& field = layout_.fields[index];
    require_same_length(path, layout_.fields.front().name, columns.front().rows(), field.name, columns[index].rows());
    if (columns[index].row_shape() != field.stored) {
      refuse("{}: a sample of {} has shape {}, but {} in {}; all files must agree", path, field.name,
             describe(columns[index].row_shape()), describe(field.stored), first_path());
    }
  }
}

void SampleFiles::survey(const std::vector<SampleColumn>& columns, const std::string& path) {
  for (size_t index = 0; index < columns.size(); ++index) {
    for (const hdf5::Scaling& scaling : columns[index].array().survey()) {
      const ChannelScale unpacking{scaling.offset, scaling.factor};
      if (const Field& field = layout_.fields[index]; index == summaries_.size()) {
        summaries_.push_back({field.name, field.target, field.channels, "", unpacking});
      }
      FieldSummary& summary = summaries_[index];
      if (summary.packed_in.empty() && scaling != hdf5::Scaling{}) summary.packed_in = path;
      if (summary.unpacking != unpacking || scaling.other_sign || scaling.factor <= 0) summary.unpacking.reset();
    }
  }
}

std::vector<SampleColumn> SampleFiles::reopen(const Part& part) const {
  part.stamp.require_unchanged();
  std::vector<SampleColumn> columns = open(part.path);
  if (columns.front().rows() != part.size) {
    refuse("{}: had {} samples when the job began and has {} now; data must not change during a run", part.path,
           part.size, columns.front().rows());
  }
  require_same_shapes(columns, part.path);
  return columns;
}

const std::vector<RawRows>& SampleFiles::contents_of(const Part& part) const {
  const std::lock_guard held(mutex_);
  std::vector<RawRows>& contents = contents_[&part - parts_.data()];
  if (contents.empty()) {
    std::vector<RawRows> all;
    for (const SampleColumn& column : reopen(part)) all.push_back(column.read_all());
    part.stamp.require_unchanged();
    contents = std::move(all);
  }
  return contents;
}

void SampleFiles::read(std::span<const int64_t> samples, const Use& use, const std::stop_token& stop) const {
  for (auto first = samples.begin(); first != samples.end() && !stop.stop_requested();) {
    if (*first < 0 || *first >= this->samples()) fail("sample {} was asked for, of {}", *first, this->samples());
    const Part& part = *std::prev(std::ranges::upper_bound(parts_, *first, {}, &Part::start));
    const auto end = std::lower_bound(first, samples.end(), part.start + part.size);
    read_part(part, {first, end}, first - samples.begin(), use, stop);
    first = end;
    heartbeat();
  }
}

std::vector<double> SampleFiles::read_middle(int64_t sample, int64_t limit) const {
  const Part& part = *std::prev(std::ranges::upper_bound(parts_, sample, {}, &Part::start));
  std::vector<double> values;
  for (const SampleColumn& column : reopen(part)) {
    Shape sizes = column.row_shape();
    while (element_count(sizes) > limit) *std::ranges::max_element(sizes) /= 2;
    Shape start = {sample - part.start};
    for (size_t axis = 0; axis < sizes.size(); ++axis) start.push_back((column.row_shape()[axis] - sizes[axis]) / 2);
    sizes.insert(sizes.begin(), 1);
    values.resize(values.size() + element_count(sizes));
    column.array().read(start, sizes, std::span(values).last(element_count(sizes)));
  }
  heartbeat();
  return values;
}

void SampleFiles::read_part(const Part& part, std::span<const int64_t> samples, size_t first_index, const Use& use,
                            const std::stop_token& stop) const {
  std::vector<int64_t> rows;
  for (const int64_t sample : samples) {
    if (rows.empty() || rows.back() != sample - part.start) rows.push_back(sample - part.start);
  }
  const std::vector<SampleColumn> columns = kept_in_memory_ ? std::vector<SampleColumn>() : reopen(part);
  std::vector<double> room;
  for (size_t number = 0; number < layout_.fields.size() && !stop.stop_requested(); ++number) {
    const Field& field = layout_.fields[number];
    size_t next = 0;
    const auto pass_on = [&](size_t index, std::span<const double> stored) {
      const int64_t row = rows[index];
      require_finite(stored, part.path, field.name, field.stored, row);
      const std::span<const double> values = field.arrange(stored, room);
      for (; next < samples.size() && samples[next] == part.start + row; ++next) {
        use({field, part.path, row, first_index + next, values});
      }
      return !stop.stop_requested();
    };
    if (kept_in_memory_) {
      const RawRows& contents = contents_of(part)[number];
      std::vector<double> stored(element_count(field.stored));
      for (size_t index = 0; index < rows.size(); ++index) {
        contents.decode(rows[index], stored);
        pass_on(index, stored);
      }
    } else {
      columns[number].read(rows, pass_on);
    }
  }
  if (!kept_in_memory_) part.stamp.require_unchanged();
}

}  // namespace tessera
