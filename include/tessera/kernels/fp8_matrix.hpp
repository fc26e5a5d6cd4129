#pragma once

#include <cstdint>

#include "tessera/core/portable.hpp"

namespace tessera {

inline constexpr int64_t fp8_block = 128;
inline constexpr float fp8_largest = 448;

// Which elements share a scale: 128 of a row, 128 by 128, or all.
enum class Fp8Scales : uint8_t { strips, tiles, tensor };

// Row-major e4m3 values, and after them their fp32 scales as cuBLASLt wants those. Both sizes are multiples of 128.
// Each scale is a power of two, so an element is exact in bf16.
struct Fp8Matrix {
  int64_t rows = 0, columns = 0;
  Fp8Scales scales{};

  // With room for the scales of any kind. What they leave of it holds nothing.
  int64_t bytes() const { return rows * columns / fp8_block * (fp8_block + int64_t{sizeof(float)}); }
  TESSERA_SHARED Fp8Matrix transposed() const { return {columns, rows, scales}; }
  TESSERA_SHARED int64_t scale_index(int64_t row, int64_t column) const {
    if (scales == Fp8Scales::tensor) return 0;
    if (scales == Fp8Scales::strips) return column / fp8_block * rows + row;
    return row / fp8_block * ((columns / fp8_block + 3) / 4 * 4) + column / fp8_block;
  }
  TESSERA_SHARED float* scale(void* data, int64_t row, int64_t column) const {
    return reinterpret_cast<float*>(static_cast<uint8_t*>(data) + rows * columns) + scale_index(row, column);
  }
  bool operator==(const Fp8Matrix&) const = default;
};

// The scale that the host has chosen for a whole tensor, and what a step then finds. Kernels only raise the latter, so
// they may run again, and in any order.
struct Fp8Range {
  float scale = 1;
  float largest = 0;   // Of the magnitudes.
  float overflow = 0;  // Infinite if that is more than the scale allows.
  float unused = 0;
};

}  // namespace tessera
