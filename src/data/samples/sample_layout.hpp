#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tessera/data/sample_data.hpp"

namespace tessera {

// A dataset that the request names, however often.
struct ColumnForm {
  std::string name;
  const char* key;                     // The first that names it.
  std::optional<std::string> letters;  // Without them, it goes by data.channel_axis.
  Shape stored;                        // One frame of one sample.

  bool has(char letter) const { return letters && letters->find(letter) != std::string::npos; }
};

enum class Side : uint8_t { input, target, weight };

// One frame of one dataset, as a part of a sample's inputs, targets or weights. Each of those is [channels, pixels].
struct Field {
  std::string name;
  size_t column = 0;
  Side side{};
  int64_t frame = 0;  // After the sample's first.
  int64_t first_channel = 0, channels = 1, pixels = 1;
  // The axes of [channels, pixels], with their steps in the stored frame. A step is 0 where values are repeated.
  Shape sizes, steps;

  // Leaves one of so many parts along one of its axes, as a field of a stored frame that is cut likewise.
  void cut(size_t axis, int64_t parts);
  // Where in the stored frame element `index` of [channels, pixels] lies.
  int64_t stored_offset(int64_t index) const;
  // `values` as [channels, pixels], in `room` if they had to move.
  std::span<const double> arrange(std::span<const double> values, std::vector<double>& room) const;
};

struct SampleLayout {
  std::vector<Field> fields;  // The inputs, the targets and the weights.
  SampleShapes shapes;
  int64_t frames = 1;  // From a sample's first to its last.
};

// The letters of a frame with `rank` axes, where data.axes gives none.
std::string default_letters(size_t rank, ChannelAxis axis);

// The place among `columns` of the one with this name, or their number.
size_t column_named(std::span<const ColumnForm> columns, const std::string& name);

// Refuses datasets that do not join. `vector_output` says that the network gives a sample one axis.
SampleLayout lay_out_sample(std::span<const ColumnForm> columns, const SampleRequest& request, bool vector_output,
                            const std::string& path);

}  // namespace tessera
