#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace tessera::report {

// A report may be sent to others, so it shows neither the run's path nor any user's name.
class Privacy {
 public:
  // The users are whoever runs this and whoever owns the directory.
  explicit Privacy(const std::filesystem::path& directory);

  // Each path becomes its last name, and each user's name becomes "user".
  std::string cleaned(std::string text) const;
  // The same for every string in it.
  void clean(nlohmann::json& document) const;

 private:
  std::vector<std::string> users_;
};

}  // namespace tessera::report
