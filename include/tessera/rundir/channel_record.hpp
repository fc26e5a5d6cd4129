#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tessera/core/shape.hpp"
#include "tessera/storage/outputs.hpp"

// What a regression's last validation leaves for the report. All values are in the targets' own units.
namespace tessera {

struct ChannelError {
  std::string dataset;
  std::optional<int64_t> component;  // Where the dataset has several channels.
  std::optional<double> rmse;        // Empty if nothing is scored.
  double deviation = 0;              // Of the targets, weighted as the errors are.
};

// One channel of one sample. The error is the prediction minus the truth, and both are NaN where nothing is scored.
struct FieldPicture {
  int64_t sample = 0, channel = 0;
  std::vector<double> truth, error;
};

struct ChannelRecord {
  static constexpr int64_t most_channels = 200, most_pictured_channels = 8, most_pictured_samples = 2;
  static constexpr int64_t longest_side = 96, longest_curve = 512;

  int64_t step = 0, samples = 0;
  int64_t channel_count = 0;           // The file lists only the first `most_channels`.
  std::vector<ChannelError> channels;  // In the order of data.targets.
  Shape grid;                          // Of the targets, without sides of 1.
  Shape block;  // The cells that make one of a picture, along the grid's last two sides or its only one.
  std::vector<FieldPicture> pictures;  // By sample, and then by channel.

  // Of each picture.
  Shape picture_shape() const;
};

inline constexpr const char* channel_record_name = "channels.json";
extern const OutputKind channel_record_output;

void write_channel_record(const std::filesystem::path& file, const ChannelRecord& record);
// Refuses a damaged one, in a message that starts with `file`.
ChannelRecord read_channel_record(const std::filesystem::path& file);

}  // namespace tessera
