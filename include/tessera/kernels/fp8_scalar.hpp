#pragma once

#include <algorithm>

#include "tessera/core/dtype.hpp"
#include "tessera/kernels/fp8_matrix.hpp"

// The 8-bit arithmetic of one element, for both back ends. It has no branches, so that loops over it vectorise.
namespace tessera::scalar {

TESSERA_SHARED uint32_t magnitude_bits(float x) { return same_bits<uint32_t>(x) & 0x7fffffffU; }

// To nearest even. It keeps a NaN, and gives the largest value for anything beyond that.
TESSERA_SHARED uint8_t to_e4m3(float x) {
  const uint32_t magnitude = std::min(magnitude_bits(x), same_bits<uint32_t>(448.0F));
  const uint32_t exponent = std::max(magnitude >> 23, 127U - 6);
  // The last bit of this number is worth one step of the result, so adding it rounds.
  const uint32_t rounder = (exponent + 20) << 23;
  const uint32_t steps = same_bits<uint32_t>(same_bits<float>(magnitude) + same_bits<float>(rounder)) - rounder;
  const uint32_t nan_bits = magnitude_bits(x) > 0x7f800000U ? 0x7fU : 0;
  return static_cast<uint8_t>(((exponent - (127 - 6)) * 8 + steps) | nan_bits | (same_bits<uint32_t>(x) >> 31 << 7));
}

TESSERA_SHARED float from_e4m3(uint8_t code) {
  const int32_t magnitude = code & 0x7f;
  const auto small = same_bits<int32_t>(static_cast<float>(magnitude) * 0x1p-9F);
  const int32_t bits = magnitude < 8 ? small : (magnitude + 120 * 8) << 20;
  return same_bits<float>(static_cast<uint32_t>(magnitude == 0x7f ? 0x7fc00000 : bits) | uint32_t{code} >> 7 << 31);
}

// The least power of two by which `largest` comes to at most 448, but no less than 2^-100, so that elements stay normal
// in bf16. Rounding would hide an infinity, so that gets a NaN.
TESSERA_SHARED float fp8_scale(float largest) {
  const uint32_t exponent = (same_bits<uint32_t>(largest) + 0x1fffffU) >> 23;
  return same_bits<float>(exponent >= 255 ? 0x7fc00000U : (std::max(exponent, 27U + 8) - 8) << 23);
}

TESSERA_SHARED float inverse_of_scale(float scale) {
  return same_bits<float>((254U << 23) - same_bits<uint32_t>(scale));
}

}  // namespace tessera::scalar
