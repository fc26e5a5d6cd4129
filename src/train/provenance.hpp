#pragma once

#include <string>

namespace tessera {

// Such as 2030-01-31T23:59:00Z.
std::string time_now();

// When, where and by what a checkpoint was written, as JSON.
std::string provenance(int ranks, const std::string& device);

}  // namespace tessera
