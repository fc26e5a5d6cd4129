#pragma once

#include <cstdint>

#include "tessera/checkpoint/checkpoint.hpp"

namespace tessera {

// Adds the training loss of a step. It is that of the weights before the step, so a usual one vouches for `last_saved`.
void follow_loss(LossTrend& trend, int64_t step, double loss, int64_t last_saved);

// Whether the last loss was near the lowest, allowing for noise.
bool is_usual(const LossTrend& trend);

}  // namespace tessera
