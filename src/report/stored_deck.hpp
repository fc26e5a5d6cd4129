#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "privacy.hpp"

namespace tessera::report {

struct DeckEntry {
  std::string shown;
  std::string identity;  // Tells apart paths that are shown alike. It must not reach a page.
  bool unset = false;    // It is `auto` or `none`, as by default.
};

struct StoredDeck {
  int64_t step = 0;
  std::map<std::string, DeckEntry> entries;  // Empty if no checkpoint can be read.
};

// From the newest checkpoint whose header is sound. Each newer one adds a fault, which starts with the file's name.
StoredDeck read_stored_deck(const std::filesystem::path& directory, const Privacy& privacy,
                            std::vector<std::string>& faults);

}  // namespace tessera::report
