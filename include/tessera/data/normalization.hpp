#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tessera {

// The network sees (value - mean) / deviation, or 0 where the deviation is 0.
struct ChannelScale {
  double mean = 0, deviation = 1;
  bool operator==(const ChannelScale&) const = default;
};

struct ChannelSource {
  std::string dataset;
  int64_t channels = 0;  // 0 where it is not known.
  bool operator==(const ChannelSource&) const = default;
};

// The datasets on which a network was trained, in the order of its channels. Empty where they are not known.
struct ChannelSources {
  std::vector<ChannelSource> inputs, targets;
  std::string channel_axis;  // As the deck spells it.
  // The first `inputs` datasets change in time, and their channels come `history` times over.
  struct Frames {
    int64_t inputs = 0, history = 1, lead = 1;
    bool operator==(const Frames&) const = default;
  } frames;
  bool operator==(const ChannelSources&) const = default;
};

// How a network's values relate to those in the training files. Its checkpoints store this.
struct Normalization {
  std::vector<ChannelScale> inputs, targets;  // One a channel; empty where data.normalize leaves values as they are.
  bool scalar_targets = false;                // The files hold one number a sample, with no axis for the channel.
  ChannelSources sources;
  bool decoded = false;             // Packed datasets are known to have been unpacked for training.
  std::vector<double> input_means;  // For missing values, where the inputs are not normalised.
  bool operator==(const Normalization&) const = default;
};

// Exact in both directions. Empty text is no normalisation; `where` starts the message about damaged text.
std::string to_text(const Normalization& normalization);
Normalization parse_normalization(std::string_view text, const std::string& where);

}  // namespace tessera
