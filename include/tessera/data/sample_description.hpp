#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tessera/core/shape.hpp"

namespace tessera {

struct DatasetDescription {
  std::string name, type;
  Shape shape, chunk;  // No chunk where it is contiguous.
  bool compressed = false;
  int64_t missing_chunks = 0;  // Never written, and meant as the fill value.
  bool packed = false;
  int64_t missing_values = 0;
  int64_t groups = 1;                // That have one, if the name has a *. The shape is the first one's.
  double smallest = 0, largest = 0;  // Unpacked.
};

struct SampleFileDescription {
  bool by_first_axis = true;       // Otherwise the deck decides what a sample is, and they are not counted.
  std::optional<int64_t> samples;  // The length of /inputs, or the one that all datasets share.
  std::vector<DatasetDescription> datasets;
  std::vector<std::string> not_read;  // Datasets that cannot hold samples, such as text and single values.
  std::vector<std::pair<std::string, std::string>> suggested_keys;  // Empty unless the layout is a known one.
};

// Reads, and so verifies, the named datasets of an HDF5 file; without names, all that could hold samples. A name
// may have a *.
SampleFileDescription describe_sample_file(const std::filesystem::path& file, std::span<const std::string> names);

}  // namespace tessera
