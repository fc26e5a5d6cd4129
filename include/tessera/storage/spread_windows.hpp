#pragma once

#include <algorithm>
#include <vector>

#include "tessera/core/arithmetic.hpp"

namespace tessera {

// All of `items`, or else `count` evenly spread stretches of `length`, the last at the very end. Fingerprints rest on
// this, so it can never change.
inline std::vector<Range> spread_windows(Range items, int64_t count, int64_t length) {
  std::vector<Range> windows;
  for (int64_t index = 0; index < std::min(items.size(), count); ++index) {
    const Range part = share(items.size(), count, index);
    const int64_t size = std::min(part.size(), length);
    const int64_t first = items.begin + (index + 1 < count ? part.begin : part.end - size);
    windows.push_back({first, first + size});
  }
  return windows;
}

}  // namespace tessera
