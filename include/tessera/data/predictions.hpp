#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tessera/data/normalization.hpp"
#include "tessera/data/sample_part.hpp"
#include "tessera/deck/settings.hpp"
#include "tessera/storage/hdf5.hpp"

namespace tessera {

// Refuses an existing file that holds anything but /predictions, or that one of the patterns `inputs` matches.
void require_replaceable(const std::filesystem::path& file, std::span<const std::string> inputs);

// One process writes a network's outputs as /predictions, in the targets' own units and axis order. The file gets its
// name in `finish`; without that, nothing is left behind.
class PredictionWriter {
 public:
  // `output_shape` is one sample's, channels first. Refuses a path that cannot be written.
  // `channel_order` has the network's channel for each one of the file; it is empty where they are the same. With
  // `frames`, each sample has a time axis.
  PredictionWriter(const std::filesystem::path& file, int64_t samples, Shape output_shape, ChannelAxis channel_axis,
                   Normalization normalization, std::vector<int64_t> channel_order = {},
                   std::optional<int> frames = {});
  PredictionWriter(const PredictionWriter&) = delete;
  PredictionWriter& operator=(const PredictionWriter&) = delete;
  ~PredictionWriter();

  // That part of one frame of any whole number of samples, without padding.
  void write(int64_t first_sample, int frame, std::span<const float> outputs, const SamplePart& part = {});
  void finish();

 private:
  std::filesystem::path path_;
  int64_t samples_;
  int64_t written_ = 0;  // Values.
  std::optional<int> frames_;
  Shape output_shape_, stored_shape_;
  bool channels_last_;
  Normalization normalization_;
  std::vector<int64_t> channel_order_;
  hdf5::Handle file_, dataset_;
};

}  // namespace tessera
