#pragma once

#include <algorithm>
#include <cstdint>

#include "tessera/core/units.hpp"

// Drivers fail to pin 512 GiB in one call, so a large arena is pinned in pieces. No copy may span two of them.
namespace tessera::cuda {

inline constexpr int64_t pinned_piece_bytes = 16 * GiB;

// Pieces end where an address is a multiple of their size, so a copy needs no list of them.
inline int64_t bytes_left_in_piece(const void* address) {
  return pinned_piece_bytes - static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) % pinned_piece_bytes);
}

// Calls visit(offset, bytes) for stretches that lie within one piece on both sides.
template <class Visit>
void for_pinned_pieces(const void* first, const void* second, int64_t bytes, const Visit& visit) {
  for (int64_t done = 0; done < bytes;) {
    const auto left = [&](const void* start) { return bytes_left_in_piece(static_cast<const char*>(start) + done); };
    const int64_t length = std::min({bytes - done, left(first), left(second)});
    visit(done, length);
    done += length;
  }
}

}  // namespace tessera::cuda
