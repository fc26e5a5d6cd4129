#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <mutex>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "sample_column.hpp"
#include "sample_layout.hpp"

namespace tessera {

// One field of one sample.
struct FieldValues {
  const Field& field;
  const std::string& path;
  int64_t row;                     // In that file.
  size_t index;                    // Into the samples that were asked for.
  std::span<const double> values;  // [channels, pixels], all finite.

  std::span<const double> channel(int64_t channel) const {
    return values.subspan(channel * field.pixels, field.pixels);
  }
  // "file.h5: /inputs[12, 0, 3]"
  std::string place(int64_t element) const {
    return element_place(path, field.name, field.stored, row, field.stored_offset(element));
  }
};

// Sample files laid end to end. Each is open only while it is read, so any number of them fits. Data that is small
// enough stays in memory once it has been read. Threads may share one.
class SampleFiles {
 public:
  // Opens and checks a file.
  static std::string survey(const std::filesystem::path& file, const SampleRequest& request);
  // Surveys the files that have no finding. `vector_output` is as for lay_out_sample.
  SampleFiles(const FileSurvey& files, SampleRequest request, bool vector_output);

  const SampleRequest& request() const { return request_; }
  const SampleLayout& layout() const { return layout_; }
  const std::string& first_path() const { return parts_.front().path; }
  int64_t file_count() const { return std::ssize(parts_); }
  int64_t samples() const { return parts_.back().start + parts_.back().size; }
  std::vector<DataFile> files() const;
  const std::vector<FieldSummary>& summaries() const { return summaries_; }
  bool kept_in_memory() const { return kept_in_memory_; }
  bool chunked() const { return chunked_; }

  // `samples` ascend, and may repeat. Each field's values come in their order. No file is opened and no chunk is read
  // twice in one call.
  using Use = std::function<void(const FieldValues&)>;
  void read(std::span<const int64_t> samples, const Use& use, const std::stop_token& stop = {}) const;
  // At most `limit` values from the middle of each field of a sample, one field after another.
  std::vector<double> read_middle(int64_t sample, int64_t limit) const;

 private:
  struct Part {
    std::string path;
    int64_t start = 0, size = 0;
    FileStamp stamp;
    std::set<int64_t> seams;
  };

  std::vector<SampleColumn> reopen(const Part& part) const;
  void require_same_shape(size_t field, int64_t samples, int64_t rows, const Shape& shape,
                          const std::string& path) const;
  void summarise(size_t field, const hdf5::Scaling& scaling, const std::string& path);
  const std::vector<RawRows>& contents_of(const Part& part) const;
  void read_part(const Part& part, std::span<const int64_t> samples, size_t first_index, const Use& use,
                 const std::stop_token& stop) const;

  SampleRequest request_;
  SampleLayout layout_;
  std::vector<Part> parts_;
  std::vector<FieldSummary> summaries_;
  bool kept_in_memory_ = false, chunked_ = false;
  mutable std::mutex mutex_;
  mutable std::vector<std::vector<RawRows>> contents_;  // By part and field; empty until a part is needed.
};

}  // namespace tessera
