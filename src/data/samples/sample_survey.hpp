#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "name_patterns.hpp"
#include "sample_column.hpp"
#include "sample_layout.hpp"

// What the headers of one sample file say.
namespace tessera {

struct ColumnFindings {
  bool has_letters = false;
  std::string letters;
  Shape stored;  // One frame.
  int n = -1, t = -1;
  std::set<std::tuple<double, double, bool>> scalings;  // Each one's factor, offset and other_sign.
  bool can_miss = false;
};

// The datasets of one group, where the names have a *, or else of the whole file.
struct GroupFindings {
  std::string match;  // What the * stands for.
  int64_t trajectories = 1, frames = 1;
};

struct SampleFindings {
  std::vector<ColumnFindings> columns;
  std::vector<GroupFindings> groups;
  std::set<int64_t> seams;  // In trajectories.
  int64_t bytes = 0;
  bool chunked = false;
  int64_t compressed_trajectories = 1, compressed_frames = 1;  // The most that one compressed chunk spans.
  FileStamp::Contents contents;
};

// The request's datasets, each once and with the weights first. Their shapes are not yet known.
std::vector<ColumnForm> columns_of(const SampleRequest& request);
SampleColumn open_column(const hdf5::Handle& file, const std::string& path, const ColumnForm& form,
                         const std::string& match, bool decode);

// Opens and checks a file. Its findings are text, so that ranks can share them.
std::string survey_samples(const std::filesystem::path& file, const SampleRequest& request);
SampleFindings parse_findings(const std::string& text);

}  // namespace tessera
