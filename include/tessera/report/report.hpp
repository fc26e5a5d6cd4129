#pragma once

#include <filesystem>
#include <span>
#include <string>

namespace tessera {

// A whole HTML page about the run in this directory, which needs no other file and no script. What the run's files
// lack is left out. Refuses a directory that holds no run. Without `pictures`, it shows none of the user's samples.
std::string report_page(const std::filesystem::path& directory, bool pictures);

// Such a page that compares these runs. It has pictures only if they are all the same run.
std::string comparison_page(std::span<const std::filesystem::path> directories, bool pictures);

}  // namespace tessera
