#pragma once

#include <fmt/core.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "tessera/deck/settings.hpp"

// What `tessera inspect` says of each kind of file. Each reads all of it, and refuses damage.
namespace tessera::cli {

struct Inspection {
  nlohmann::ordered_json document;
  std::string text;
};

inline std::string row(std::string_view label, const std::string& value) {
  return fmt::format("  {:<18}{}\n", label, value);
}

Inspection describe_checkpoint(const std::filesystem::path& file);
Inspection describe_tokens(const std::filesystem::path& file, DataFormat format);
// Without names, of all datasets that could hold samples.
Inspection describe_samples(const std::filesystem::path& file, const std::vector<std::string>& names);

}  // namespace tessera::cli
