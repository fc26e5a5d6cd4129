#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "history.hpp"
#include "privacy.hpp"
#include "stored_deck.hpp"
#include "tessera/rundir/channel_record.hpp"

namespace tessera::report {

// What a page may say of a run. All its text has been through Privacy.
struct Run {  // NOLINT(bugprone-exception-escape): it suspects json's destructor.
  std::string name;
  std::string status, cause;
  History history;
  nlohmann::json summary, plan;  // Null if absent or damaged.
  StoredDeck deck;
  std::optional<ChannelRecord> channels;
  std::vector<std::string> omissions;  // What was damaged. Each has had its warning.
};

// Refuses a directory that does not exist.
std::filesystem::path full_path_of_run(const std::filesystem::path& directory);
// Refuses a directory that holds no run.
Run read_run(const std::filesystem::path& directory, const Privacy& privacy);

}  // namespace tessera::report
