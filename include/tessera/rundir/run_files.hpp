#pragma once

#include <filesystem>

#include "tessera/storage/outputs.hpp"

// The names that a run takes in its directory, and what becomes of other files that have them. All on one rank.
namespace tessera {

// Before any work. Refuses another program's metrics.csv, and its other files unless the directory is already a run's.
void require_run_names(const std::filesystem::path& directory);

// Gives a foreign or damaged file another name, with a warning.
void make_way(const std::filesystem::path& file, const OutputKind& kind);

// Whether the run in `directory` will write or obey a file at `path`.
bool is_run_name(const std::filesystem::path& path, const std::filesystem::path& directory);

}  // namespace tessera
