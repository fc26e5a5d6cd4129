#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

namespace tessera::report {

using Rgb = std::array<uint8_t, 3>;

// An image as a data: address. `pixels` go by rows from the top, and each is a place in the palette.
std::string bitmap_address(std::span<const uint8_t> pixels, int64_t width, std::span<const Rgb> palette);

}  // namespace tessera::report
