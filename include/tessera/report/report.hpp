#pragma once

#include <filesystem>
#include <span>
#include <string>

namespace tessera {

// A whole HTML page about the run in this directory, which needs no other file and no script. What the run's files
// lack is left out. Refuses a directory that holds no run.
std::string report_page(const std::filesystem::path& directory);

// Such a page that compares these runs.
std::string comparison_page(std::span<const std::filesystem::path> directories);

}  // namespace tessera
