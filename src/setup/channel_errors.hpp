#pragma once

#include <memory>
#include <span>
#include <string>

#include "tessera/setup/run_data.hpp"

namespace tessera {

// For a regression on validation data of so many samples. `datasets` are data.targets.
std::unique_ptr<OutputMetric> channel_errors(const Normalization& normalization, std::span<const std::string> datasets,
                                             int64_t samples);

}  // namespace tessera
