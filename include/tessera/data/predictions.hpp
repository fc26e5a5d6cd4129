#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "tessera/data/normalization.hpp"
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
  // `channel_order` has the network's channel for each one of the file; it is empty where they are the same.
  PredictionWriter(const std::filesystem::path& file, int64_t samples, Shape output_shape, ChannelAxis channel_axis,
                   Normalization normalization, std::vector<int64_t> channel_order = {});
  PredictionWriter(const PredictionWriter&) = delete;
  PredictionWriter& operator=(const PredictionWriter&) = delete;
  ~PredictionWriter();

  // The next samples: any whole number of them, without padding.
  void append(std::span<const float> outputs);
  void finish();

 private:
  std::filesystem::path path_;
  int64_t samples_, written_ = 0;
  Shape output_shape_, stored_shape_;
  bool channels_last_;
  Normalization normalization_;
  std::vector<int64_t> channel_order_;
  hdf5::Handle file_, dataset_;
};

}  // namespace tessera
