#include "sample_files.hpp"

#include <algorithm>

#include "tessera/core/arithmetic.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/progress.hpp"

namespace tessera {

SampleFiles::SampleFiles(const FileSurvey& files, SampleRequest request, bool vector_output)
    : request_(std::move(request)), columns_(columns_of(request_)) {
  int64_t bytes = 0;
  for (size_t file = 0; file < files.files.size(); ++file) {
    const std::string path = files.files[file];
    const SampleFindings found =
        parse_findings(files.has(file) ? files.findings[file] : survey_samples(path, request_));
    // Only a rollout's files may lack a column, which is that of the weights.
    if (file == 0 && found.columns.size() < columns_.size()) {
      request_.fed_back.clear();
      columns_ = columns_of(request_);
    }
    if (found.columns.size() != columns_.size()) {
      refuse("only one of {} and {} has {}, which data.loss_weights names; all files must agree", first_path(), path,
             request_.axes.loss_weights);
    }
    for (size_t number = 0; number < columns_.size(); ++number) {
      ColumnForm& form = columns_[number];
      const ColumnFindings& own = found.columns[number];
      if (file == 0) form.stored = own.stored;
      if (file == 0 && own.has_letters) form.letters = own.letters;
      if (own.stored != form.stored || own.letters != form.letters.value_or("")) {
        refuse("{}: a sample of {} has shape {}, but {} in {}; all files must agree", path, form.name,
               describe(own.stored), describe(form.stored), first_path());
      }
    }
    if (file == 0) layout_ = lay_out_sample(columns_, request_, vector_output, path);
    add_file(path, found);
    summarise(found, path);
    bytes = checked_add(bytes, found.bytes);
    heartbeat();
  }
  kept_in_memory_ = bytes <= request_.memory_bytes;
  contents_.resize(parts_.size());
}

void SampleFiles::add_file(const std::string& path, const SampleFindings& found) {
  const int64_t first = parts_.empty() ? 0 : samples();
  int64_t next = first;
  for (const GroupFindings& group : found.groups) {
    const int64_t each = group.frames - layout_.frames + 1;
    if (each < 1) continue;
    const int64_t end = checked_add(next, checked_multiply(group.trajectories, each));
    parts_.push_back({files_.size(), group, {std::exchange(next, end), end}});
    const int64_t run = found.compressed_trajectories > 1 ? found.compressed_trajectories * each
                                                          : std::min(found.compressed_frames, each);
    compressed_run_ = std::max(compressed_run_, run);
  }
  if (next == first) {
    refuse("{}: its trajectories have at most {} frames, but data.history and data.lead make a sample span {}", path,
           std::ranges::max(found.groups, {}, &GroupFindings::frames).frames, layout_.frames);
  }
  std::set<int64_t> seams;
  for (const int64_t seam : found.seams) {
    if (found.groups.size() == 1) seams.insert(seam * parts_.back().per_trajectory());
  }
  files_.push_back({path, {first, next}, FileStamp(path, found.contents), seams});
  chunked_ = chunked_ || found.chunked;
}

void SampleFiles::summarise(const SampleFindings& found, const std::string& path) {
  size_t next = 0;
  for (const Field& field : layout_.fields) {
    if (field.side == Side::weight || (field.side == Side::input && field.frame > 0)) continue;
    const ColumnFindings& column = found.columns[field.column];
    inputs_can_miss_ = inputs_can_miss_ || (field.side == Side::input && column.can_miss);
    for (const auto& [factor, offset, other_sign] : column.scalings) {
      const ChannelScale unpacking{offset, factor};
      if (next == summaries_.size())
        summaries_.push_back({field.name, field.side == Side::target, field.channels, "", unpacking, column.t >= 0});
      FieldSummary& summary = summaries_[next];
      if (summary.packed_in.empty() && (unpacking != ChannelScale{} || other_sign)) summary.packed_in = path;
      if (summary.unpacking != unpacking || other_sign || factor <= 0) summary.unpacking.reset();
    }
    ++next;
  }
}

std::vector<DataFile> SampleFiles::files() const {
  std::vector<DataFile> all;
  all.reserve(files_.size());
  for (const File& file : files_) all.push_back({file.path, file.samples, file.seams});
  return all;
}

std::vector<int64_t> SampleFiles::trajectory_starts() const {
  std::vector<int64_t> starts;
  if (std::ranges::none_of(columns_, [](const ColumnForm& form) { return form.has('t'); })) return starts;
  for (const Part& part : parts_) {
    for (int64_t start = part.samples.begin; start < part.samples.end; start += part.per_trajectory())
      starts.push_back(start);
  }
  return starts;
}

const SampleFiles::Part& SampleFiles::part_of(int64_t sample) const {
  if (sample < 0 || sample >= samples()) fail("sample {} was asked for, of {}", sample, samples());
  return *std::ranges::upper_bound(parts_, sample, {}, [](const Part& part) { return part.samples.end; });
}

int64_t SampleFiles::row_of(const Part& part, int64_t sample, const Field& field) const {
  const ColumnForm& form = columns_[field.column];
  const int64_t own = sample - part.samples.begin;
  const int64_t trajectory = !form.letters || form.has('n') ? own / part.per_trajectory() : 0;
  return form.has('t') ? trajectory * part.group.frames + own % part.per_trajectory() + field.frame : trajectory;
}

std::vector<SampleColumn> SampleFiles::reopen(const Part& part) const {
  const File& file = files_[part.file];
  file.stamp.require_unchanged();
  const hdf5::Handle opened = hdf5::open_read_only(file.path);
  std::vector<SampleColumn> columns;
  for (const ColumnForm& form : columns_) {
    const SampleColumn& column =
        columns.emplace_back(open_column(opened, file.path, form, part.group.match, request_.decode));
    const RowAxes& axes = column.axes();
    if ((axes.n >= 0 && axes.trajectories() != part.group.trajectories) ||
        (axes.t >= 0 && axes.frames() != part.group.frames) || column.row_shape() != form.stored) {
      refuse(
          "{} had {} samples of shape {} when the job began, and has the shape {} now; data must not change during a "
          "run",
          column.array().what(), part.group.trajectories, describe(form.stored), describe(axes.shape));
    }
  }
  return columns;
}

const std::vector<SampleFiles::Contents>& SampleFiles::contents_of(const Part& part) const {
  const std::lock_guard held(mutex_);
  std::vector<Contents>& contents = contents_[&part - parts_.data()];
  if (contents.empty()) {
    std::vector<Contents> all;
    for (const SampleColumn& column : reopen(part)) all.push_back({column.axes(), column.read_all()});
    files_[part.file].stamp.require_unchanged();
    contents = std::move(all);
  }
  return contents;
}

void SampleFiles::read(std::span<const int64_t> samples, const Use& use, const std::stop_token& stop,
                       const SamplePart& piece) const {
  read_columns(columns_.size(), samples, use, stop, piece);
}

// Samples that share a compressed chunk are better read together.
bool SampleFiles::reads_in_parts(const SamplePart& piece) const {
  if (kept_in_memory_ || compressed_run_ > 1) return false;
  const SampleShapes& shapes = layout_.shapes;
  return std::ranges::all_of(layout_.fields, [&](const Field& field) {
    // The fields of one column are read together.
    const Field& first = *std::ranges::find(layout_.fields, field.column, &Field::column);
    if (!is_cut(field, piece) || !is_cut(first, piece)) return is_cut(field, piece) == is_cut(first, piece);
    const Shape& sample = field.side == Side::input || request_.targets.empty() ? shapes.input : shapes.target;
    return sample.size() == shapes.input.size() && field.sizes.size() + 1 >= sample.size() &&
           field.sizes[axis_of(field, piece)] == sample[1 + piece.axis] && sample[1 + piece.axis] % piece.parts == 0 &&
           step_along(field, piece) == step_along(first, piece);
  });
}

// They are the first column, which may be an input too.
void SampleFiles::read_weights(std::span<const int64_t> samples, const Use& use) const {
  const auto use_weights = [&](const FieldValues& found) {
    if (found.field.side == Side::weight) use(found);
  };
  read_columns(1, samples, use_weights, {}, {});
}

void SampleFiles::read_columns(size_t count, std::span<const int64_t> samples, const Use& use,
                               const std::stop_token& stop, const SamplePart& piece) const {
  for (auto first = samples.begin(); first != samples.end() && !stop.stop_requested();) {
    const Part& part = part_of(*first);
    const auto end = std::lower_bound(first, samples.end(), part.samples.end);
    read_part(part, count, {first, end}, first - samples.begin(), use, stop, piece);
    first = end;
    heartbeat();
  }
}

std::vector<double> SampleFiles::read_middle(int64_t sample, int64_t limit) const {
  const Part& part = part_of(sample);
  const std::vector<SampleColumn> columns = reopen(part);
  std::vector<double> values;
  for (const Field& field : layout_.fields)
    columns[field.column].read_middle(row_of(part, sample, field), limit, values);
  heartbeat();
  return values;
}

void SampleFiles::read_part(const Part& part, size_t count, std::span<const int64_t> samples, size_t first_index,
                            const Use& use, const std::stop_token& stop, const SamplePart& piece) const {
  struct Need {
    int64_t row;
    const Field* field;
    size_t index;
  };
  const File& file = files_[part.file];
  const std::vector<SampleColumn> columns = kept_in_memory_ ? std::vector<SampleColumn>() : reopen(part);
  std::vector<double> room;
  std::vector<Field> fields = layout_.fields;
  std::vector<int64_t> split_steps(columns_.size());
  for (Field& field : fields) {
    if (!is_cut(field, piece)) continue;
    split_steps[field.column] = step_along(field, piece);
    field.cut(axis_of(field, piece), piece.parts);
  }
  for (size_t number = 0; number < count && !stop.stop_requested(); ++number) {
    // A frame serves several samples, as an input and as a target. The weights are the last field, and go first.
    std::vector<Need> needs;
    for (auto field = fields.rbegin(); field != fields.rend(); ++field) {
      for (size_t index = 0; field->column == number && index < samples.size(); ++index)
        needs.push_back({row_of(part, samples[index], *field), &*field, first_index + index});
    }
    std::ranges::stable_sort(needs, {}, &Need::row);
    std::vector<int64_t> rows;
    for (const Need& need : needs) {
      if (rows.empty() || rows.back() != need.row) rows.push_back(need.row);
    }
    const std::string name = name_in_group(columns_[number].name, part.group.match);
    const RowAxes axes = kept_in_memory_ ? contents_of(part)[number].axes
                                         : columns[number].axes().cut(split_steps[number], piece.parts, piece.index);
    auto next = needs.begin();
    const auto pass_on = [&](size_t index, std::span<const double> stored) {
      if (const std::string fault = describe_first_bad(stored, file.path, name, axes, rows[index]); !fault.empty())
        refuse("{}", fault);
      std::span<const double> values;
      for (const Field* arranged = nullptr; next != needs.end() && next->row == rows[index]; ++next) {
        if (std::exchange(arranged, next->field) != next->field) values = next->field->arrange(stored, room);
        use({*next->field, file.path, name, axes, next->row, next->index, values});
      }
      return !stop.stop_requested();
    };
    if (kept_in_memory_) {
      const RawRows& contents = contents_of(part)[number].rows;
      std::vector<double> stored(element_count(columns_[number].stored));
      for (size_t index = 0; index < rows.size(); ++index) {
        contents.decode(rows[index], stored);
        pass_on(index, stored);
      }
    } else if (split_steps[number] > 0) {
      std::vector<double> stored(element_count(axes.row_shape()));
      for (size_t index = 0; index < rows.size() && !stop.stop_requested(); ++index) {
        columns[number].read_box(axes, rows[index], stored);
        pass_on(index, stored);
      }
    } else {
      columns[number].read(rows, pass_on);
    }
  }
  if (!kept_in_memory_) file.stamp.require_unchanged();
}

}  // namespace tessera
