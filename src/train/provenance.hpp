#pragma once

#include <optional>
#include <string>

namespace tessera {

// Such as 2030-01-31T23:59:00Z.
std::string time_now();

// When, where and by what a checkpoint was written, as JSON.
std::string provenance(int ranks, const std::string& device, std::optional<double> save_seconds);
// What a save is expected to take on so many ranks, by an earlier job's provenance.
std::optional<double> earlier_save_seconds(const std::string& provenance, int ranks);

}  // namespace tessera
