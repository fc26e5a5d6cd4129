#include "sample_files.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <tuple>

#include "tessera/core/arithmetic.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/progress.hpp"

namespace tessera {
namespace {

std::vector<SampleColumn> open_columns(const std::string& path, const SampleRequest& request) {
  const hdf5::Handle file = hdf5::open_read_only(path);
  std::vector<SampleColumn> columns;
  const auto add = [&](const std::vector<std::string>& names, const char* key) {
    for (const std::string& name : names) {
      require_dataset(file, path, name, key);
      columns.emplace_back(file, path, name, request.decode ? hdf5::Reading::values : hdf5::Reading::undecoded);
    }
  };
  add(request.inputs, "data.inputs");
  add(request.targets, "data.targets");
  return columns;
}

struct ColumnFindings {
  int64_t rows = 0, row_bytes = 0;
  Shape shape;
  std::vector<std::tuple<double, double, bool>> scalings;  // Each one's factor, offset and other_sign.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ColumnFindings, rows, row_bytes, shape, scalings)

struct SampleFindings {
  std::vector<ColumnFindings> columns;
  std::set<int64_t> seams;
  bool chunked = false;
  FileStamp::Contents contents;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SampleFindings, columns, seams, chunked, contents)

}  // namespace

std::string SampleFiles::survey(const std::filesystem::path& file, const SampleRequest& request) {
  if (!hdf5::has_signature(file)) refuse("{}: is not an HDF5 file, which is what a network reads", file.string());
  SampleFindings found{.contents = FileStamp::contents_of(file)};
  for (const SampleColumn& column : open_columns(file, request)) {
    found.columns.push_back({column.rows(), column.row_bytes(), column.row_shape()});
    for (const hdf5::Scaling& scaling : column.array().survey())
      found.columns.back().scalings.emplace_back(scaling.factor, scaling.offset, scaling.other_sign);
    found.seams.merge(column.array().seams());
    found.chunked = found.chunked || !column.array().storage().chunk.empty();
  }
  return nlohmann::json(found).dump();
}

SampleFiles::SampleFiles(const FileSurvey& files, SampleRequest request, bool vector_output)
    : request_(std::move(request)), contents_(files.files.size()) {
  int64_t start = 0;
  int64_t bytes = 0;
  for (size_t file = 0; file < files.files.size(); ++file) {
    const std::string path = files.files[file];
    const SampleFindings found = nlohmann::json::parse(files.has(file) ? files.findings[file] : survey(path, request_));
    const std::vector<ColumnFindings>& columns = found.columns;
    if (parts_.empty()) {
      std::vector<Field> fields;
      fields.reserve(columns.size());
      for (const std::string& name : request_.inputs) fields.push_back({name, columns[fields.size()].shape});
      for (const std::string& name : request_.targets) fields.push_back({name, columns[fields.size()].shape, true});
      layout_ = lay_out_sample(std::move(fields), request_, vector_output, path);
    }
    parts_.push_back({path, start, columns.front().rows, FileStamp(path, found.contents), found.seams});
    for (size_t field = 0; field < columns.size(); ++field) {
      const ColumnFindings& column = columns[field];
      require_same_shape(field, parts_.back().size, column.rows, column.shape, path);
      for (const auto& [factor, offset, other_sign] : column.scalings)
        summarise(field, {.factor = factor, .offset = offset, .other_sign = other_sign}, path);
      bytes = checked_add(bytes, checked_multiply(column.rows, column.row_bytes));
    }
    start = checked_add(start, parts_.back().size);
    chunked_ = chunked_ || found.chunked;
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

void SampleFiles::require_same_shape(size_t field, int64_t samples, int64_t rows, const Shape& shape,
                                     const std::string& path) const {
  const Field& own = layout_.fields[field];
  require_same_length(path, layout_.fields.front().name, samples, own.name, rows);
  if (shape != own.stored) {
    refuse("{}: a sample of {} has shape {}, but {} in {}; all files must agree", path, own.name, describe(shape),
           describe(own.stored), first_path());
  }
}

void SampleFiles::summarise(size_t field, const hdf5::Scaling& scaling, const std::string& path) {
  const ChannelScale unpacking{scaling.offset, scaling.factor};
  if (const Field& own = layout_.fields[field]; field == summaries_.size())
    summaries_.push_back({own.name, own.target, own.channels, "", unpacking});
  FieldSummary& summary = summaries_[field];
  if (summary.packed_in.empty() && scaling != hdf5::Scaling{}) summary.packed_in = path;
  if (summary.unpacking != unpacking || scaling.other_sign || scaling.factor <= 0) summary.unpacking.reset();
}

std::vector<SampleColumn> SampleFiles::reopen(const Part& part) const {
  part.stamp.require_unchanged();
  std::vector<SampleColumn> columns = open_columns(part.path, request_);
  if (columns.front().rows() != part.size) {
    refuse("{}: had {} samples when the job began and has {} now; data must not change during a run", part.path,
           part.size, columns.front().rows());
  }
  for (size_t field = 0; field < columns.size(); ++field)
    require_same_shape(field, part.size, columns[field].rows(), columns[field].row_shape(), part.path);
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
