#pragma once

#include <cstdint>

#include "tessera/core/dtype.hpp"

namespace tessera {

// IEEE half precision, which files hold and no kernel computes in.
inline float from_fp16(uint16_t bits) {
  const uint32_t magnitude = (bits & 0x7fffU) << 13;
  // Moved into fp32's fields, only the exponent's bias is off. Subnormal numbers are scaled as integers.
  auto value = same_bits<float>(magnitude + (112U << 23));
  if ((bits & 0x7c00U) == 0) value = static_cast<float>(bits & 0x3ffU) * 0x1p-24F;
  if ((bits & 0x7c00U) == 0x7c00U) value = same_bits<float>(magnitude | 0x7f800000U);
  return (bits & 0x8000U) != 0 ? -value : value;
}

}  // namespace tessera
