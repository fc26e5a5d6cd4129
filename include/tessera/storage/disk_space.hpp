#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace tessera {

// Why `files` new files of `bytes` each would not fit in the folder of `probe`, if so. `probe` is a name that this may
// create and remove.
std::optional<std::string> lack_of_room(const std::filesystem::path& probe, int64_t files, int64_t bytes);

}  // namespace tessera
