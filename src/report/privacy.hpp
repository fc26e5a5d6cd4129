#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <vector>

namespace tessera::report {

// A report may be sent to others, so it shows neither the run's path nor any user's name.
class Privacy {
 public:
  // The users are whoever runs this and whoever owns one of the directories.
  explicit Privacy(std::span<const std::filesystem::path> directories);

  // Each path becomes its last name, and each user's name becomes "user".
  std::string cleaned(const std::string& text) const;
  // The same for every string in it.
  void clean(nlohmann::json& document) const;
  // For what is known to be one path, whose end need not be guessed.
  std::string cleaned_path(const std::filesystem::path& path) const;
  std::string without_users(std::string text) const;

 private:
  std::vector<std::string> users_;
};

}  // namespace tessera::report
