#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <mutex>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "sample_survey.hpp"

namespace tessera {

// One field of one sample.
struct FieldValues {
  const Field& field;
  const std::string &path, &dataset;
  const RowAxes& axes;
  int64_t row;                     // In that dataset.
  size_t index;                    // Into the samples that were asked for.
  std::span<const double> values;  // [channels, pixels], each finite or a NaN for a missing value.

  std::span<const double> channel(int64_t channel) const {
    return values.subspan(channel * field.pixels, field.pixels);
  }
  // "file.h5: /inputs[12, 0, 3]"
  std::string place(int64_t element) const {
    return element_place(path, dataset, axes.index_of(row, field.stored_offset(element)));
  }
};

// Sample files laid end to end. Each is open only while it is read, so any number of them fits. Data that is small
// enough stays in memory once it has been read. Threads may share one.
class SampleFiles {
 public:
  // Surveys the files that have no finding. `vector_output` is as for lay_out_sample.
  SampleFiles(const FileSurvey& files, SampleRequest request, bool vector_output);

  const SampleRequest& request() const { return request_; }
  const SampleLayout& layout() const { return layout_; }
  const std::vector<ColumnForm>& columns() const { return columns_; }
  const std::string& first_path() const { return files_.front().path; }
  int64_t file_count() const { return std::ssize(files_); }
  int64_t samples() const { return parts_.back().samples.end; }
  // The first sample of each that has any. Empty without a t axis.
  std::vector<int64_t> trajectory_starts() const;
  std::vector<DataFile> files() const;
  const std::vector<FieldSummary>& summaries() const { return summaries_; }
  bool kept_in_memory() const { return kept_in_memory_; }
  bool chunked() const { return chunked_; }
  bool inputs_can_miss() const { return inputs_can_miss_; }
  // The most consecutive samples that share a compressed chunk.
  int64_t compressed_run() const { return compressed_run_; }

  // `samples` ascend, and may repeat. Each field's values come in their order, and a sample's weights before its
  // targets. No file is opened and no chunk is read
  // twice in one call.
  using Use = std::function<void(const FieldValues&)>;
  void read(std::span<const int64_t> samples, const Use& use, const std::stop_token& stop = {},
            const SamplePart& piece = {}) const;
  // Whether `read` can take such a part of the inputs' and the targets' grids, and gains by it.
  bool reads_in_parts(const SamplePart& piece) const;
  // The same for the weights alone.
  void read_weights(std::span<const int64_t> samples, const Use& use) const;
  // At most `limit` values from the middle of each field of a sample, one field after another.
  std::vector<double> read_middle(int64_t sample, int64_t limit) const;

 private:
  struct File {
    std::string path;
    Range samples;
    FileStamp stamp;
    std::set<int64_t> seams;
  };
  // One group of a file.
  struct Part {
    size_t file = 0;
    GroupFindings group;
    Range samples;

    int64_t per_trajectory() const { return samples.size() / group.trajectories; }
  };
  struct Contents {
    RowAxes axes;
    RawRows rows;
  };

  void add_file(const std::string& path, const SampleFindings& found);
  void summarise(const SampleFindings& found, const std::string& path);
  const Part& part_of(int64_t sample) const;
  int64_t row_of(const Part& part, int64_t sample, const Field& field) const;
  std::vector<SampleColumn> reopen(const Part& part) const;
  const std::vector<Contents>& contents_of(const Part& part) const;
  void read_columns(size_t count, std::span<const int64_t> samples, const Use& use, const std::stop_token& stop,
                    const SamplePart& piece) const;
  void read_part(const Part& part, size_t count, std::span<const int64_t> samples, size_t first_index, const Use& use,
                 const std::stop_token& stop, const SamplePart& piece) const;
  static bool is_cut(const Field& field, const SamplePart& piece) {
    return piece.parts > 1 && (piece.of_targets || field.side == Side::input);
  }
  // How far apart the split axis's values lie in a stored frame. 0 if they are repeated along it.
  int64_t step_along(const Field& field, const SamplePart& piece) const { return field.steps[axis_of(field, piece)]; }
  size_t axis_of(const Field& field, const SamplePart& piece) const {
    return field.sizes.size() + 1 + piece.axis - layout_.shapes.input.size();
  }

  SampleRequest request_;
  std::vector<ColumnForm> columns_;
  SampleLayout layout_;
  std::vector<File> files_;
  std::vector<Part> parts_;
  std::vector<FieldSummary> summaries_;
  bool kept_in_memory_ = false, chunked_ = false, inputs_can_miss_ = false;
  int64_t compressed_run_ = 1;
  mutable std::mutex mutex_;
  mutable std::vector<std::vector<Contents>> contents_;  // By part and column; empty until a part is needed.
};

}  // namespace tessera
