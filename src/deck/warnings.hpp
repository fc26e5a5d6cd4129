#pragma once

#include <string>
#include <vector>

#include "tessera/deck/settings.hpp"

namespace tessera::deck {

struct UnusedKeys {
  std::vector<const char*> keys;
  std::string reason;  // Follows "has no effect".
};

// The keys that mean nothing to this model's family and kind of rotary scaling.
std::vector<UnusedKeys> unused_keys(const Architecture& model);

}  // namespace tessera::deck
