#include "provenance.hpp"

#include <fmt/chrono.h>

#include <ctime>
#include <nlohmann/json.hpp>

#include "tessera/core/version.hpp"

namespace tessera {

std::string time_now() { return fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr))); }

std::string provenance(int ranks, const std::string& device) {
  return nlohmann::ordered_json{{"tessera", version}, {"written", time_now()}, {"ranks", ranks}, {"device", device}}
      .dump();
}

}  // namespace tessera
