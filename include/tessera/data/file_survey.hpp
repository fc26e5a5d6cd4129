#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace tessera {

// What opening each file of a list has shown, so that ranks can share the opening out.
struct FileSurvey {
  std::vector<std::filesystem::path> files;
  // For each file. Empty for one with a fault, which whoever takes the survey then meets for itself.
  std::vector<std::string> findings;

  bool has(size_t file) const { return file < findings.size() && !findings[file].empty(); }
};

// How a kind of data makes a survey. Both may refuse.
struct FileSurveyor {
  std::function<std::vector<std::filesystem::path>()> list;
  std::function<std::string(const std::filesystem::path&)> look;
};

}  // namespace tessera
