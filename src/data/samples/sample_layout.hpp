#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tessera/data/sample_data.hpp"

namespace tessera {

// One dataset's part in a sample's inputs or targets, each of which is [channels, pixels].
struct Field {
  std::string name;
  Shape stored;  // One sample, as the files have it.
  bool target = false;
  int64_t first_channel = 0, channels = 1, pixels = 1;
  bool channels_last = false, broadcast = false;

  // Where in the stored sample element `index` of [channels, pixels] lies.
  int64_t stored_offset(int64_t index) const;
  // `values` as [channels, pixels], in `room` if they had to move.
  std::span<const double> arrange(std::span<const double> values, std::vector<double>& room) const;
};

struct SampleLayout {
  std::vector<Field> fields;
  SampleShapes shapes;
};

// Places the fields, of which only `name`, `stored` and `target` are given. Refuses those that do not join.
// `vector_output` says that the network gives a sample one axis.
SampleLayout lay_out_sample(std::vector<Field> fields, const SampleRequest& request, bool vector_output,
                            const std::string& path);

}  // namespace tessera
