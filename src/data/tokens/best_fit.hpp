#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "tessera/core/arithmetic.hpp"

namespace tessera {

// `each` pieces of one length go into every one of these rows. Pieces of a length are placed in their own order.
struct Placement {
  Range rows;
  int64_t length = 0, each = 0;
};

// Best-fit decreasing: the longest piece goes first, into the row with the least room that holds it, or else into a new
// one. `counts[n]` pieces have length n, and a row has room for counts.size() - 1 tokens in `most_pieces` pieces.
// Rows that are alike are filled together, so the work follows the number of lengths and not of pieces.
// Returns the number of rows. A restarted run packs its data again, so the result can never change.
int64_t pack_best_fit(std::span<const int64_t> counts, int64_t most_pieces,
                      const std::function<void(const Placement&)>& place = {});

}  // namespace tessera
