#pragma once

#include <vector>

#include "tessera/families/architecture.hpp"

namespace tessera {

struct Rotary {
  std::vector<double> frequencies;  // For each pair of a head's features, the radians by which one position turns it.
  double amplitude = 1;
};

// For heads of which `width` features turn, and documents of up to `longest` tokens.
Rotary rotary(int64_t width, double theta, const RopeScaling& scaling, int64_t longest);

}  // namespace tessera
