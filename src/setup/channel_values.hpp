#pragma once

#include <cmath>
#include <cstdint>

#include "tessera/data/normalization.hpp"

namespace tessera {

// One channel of one sample, as a batch and the network's outputs have it. It gives the targets' own units.
struct ChannelValues {
  const float *targets = nullptr, *outputs = nullptr;
  const float* weights = nullptr;  // Optional.
  // For a channel that was constant in training, which is predicted as that constant whatever the network says.
  const float* departures = nullptr;
  ChannelScale scale;

  double weight(int64_t cell) const { return std::isnan(targets[cell]) ? 0 : weights != nullptr ? weights[cell] : 1; }
  double truth(int64_t cell) const {
    return scale.mean + (departures != nullptr ? departures[cell] : targets[cell] * scale.deviation);
  }
  double error(int64_t cell) const {
    return departures != nullptr ? -departures[cell] : (double{outputs[cell]} - targets[cell]) * scale.deviation;
  }
};

}  // namespace tessera
