#pragma once

#include <cstdint>

#include "sample_files.hpp"

namespace tessera {

// Collective: the scales of the inputs, of the targets or of both. It reads `block` samples at a time.
Normalization measure_channels(const SampleFiles& files, bool inputs, bool targets, int64_t block, const Job& job);

}  // namespace tessera
