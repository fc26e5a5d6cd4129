#include "provenance.hpp"

#include <fmt/chrono.h>

#include <algorithm>
#include <ctime>
#include <nlohmann/json.hpp>

#include "tessera/core/version.hpp"

namespace tessera {

std::string time_now() { return fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr))); }

std::string provenance(int ranks, const std::string& device, std::optional<double> save_seconds) {
  nlohmann::ordered_json facts{{"tessera", version}, {"written", time_now()}, {"ranks", ranks}, {"device", device}};
  if (save_seconds) facts["save_seconds"] = *save_seconds;
  return facts.dump();
}

// Fewer ranks may have fewer links to the disks, and more need not be faster.
std::optional<double> earlier_save_seconds(const std::string& provenance, int ranks) {
  nlohmann::json facts = nlohmann::json::parse(provenance, nullptr, false);
  if (!facts.is_object() || !facts["save_seconds"].is_number() || !facts["ranks"].is_number()) return std::nullopt;
  return facts["save_seconds"].get<double>() * std::max(facts["ranks"].get<double>() / ranks, 1.0);
}

}  // namespace tessera
