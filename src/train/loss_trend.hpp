#pragma once

#include <cstdint>

#include "tessera/checkpoint/checkpoint.hpp"

namespace tessera {

// Adds a step's training loss. It is measured before the update, so a normal one marks `last_saved` as good.
void follow_loss(LossTrend& trend, int64_t step, double loss, int64_t last_saved);

// Whether the last loss was near the lowest, allowing for noise.
bool is_usual(const LossTrend& trend);

}  // namespace tessera
