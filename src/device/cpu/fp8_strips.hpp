#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>

#include "parallel.hpp"
#include "tessera/kernels/fp8.hpp"
#include "tessera/kernels/fp8_scalar.hpp"

// Rounding 128 neighbours to 8 bits, for one thread.
namespace tessera::cpu {

// A NaN does not count.
template <class T>
float largest_in_strip(const T* values) {
  uint32_t largest = 0;
#pragma omp simd reduction(max : largest)
  for (int64_t i = 0; i < fp8_block; ++i) {
    const uint32_t bits = scalar::magnitude_bits(float(values[i]));
    largest = std::max(largest, bits > 0x7f800000U ? 0 : bits);
  }
  return same_bits<float>(largest);
}

template <class T>
void round_strip(const T* values, float scale, uint8_t* codes) {
  for_lanes(fp8_block, [=, factor = scalar::inverse_of_scale(scale)](int64_t i) {
    codes[i] = scalar::to_e4m3(float(values[i]) * factor);
  });
}

// The scale for a strip with this largest magnitude, which a range records.
inline float strip_scale(float largest, Fp8Range* range) {
  if (range == nullptr) return scalar::fp8_scale(largest);
  const std::atomic_ref recorded(range->largest);
  for (float seen = recorded; seen < largest && !recorded.compare_exchange_weak(seen, largest);) {
  }
  if (largest > range->scale * fp8_largest) std::atomic_ref(range->overflow) = INFINITY;
  return range->scale;
}

// Only the first strip stores a whole tensor's scale, so that no two threads write it.
inline void store_scale(const Fp8Matrix& matrix, void* data, int64_t row, int64_t column, float scale) {
  if (matrix.scales != Fp8Scales::tensor || row + column == 0) *matrix.scale(data, row, column) = scale;
}

// `value(column)` is rounded to bf16 first.
template <class Value>
void write_narrow_row(const kernels::Fp8Rows& narrow, int64_t rows, int64_t columns, int64_t row, Value value) {
  if (!narrow.by_rows) return;
  for (int64_t first = 0; first < columns; first += fp8_block) {
    BFloat16 strip[fp8_block];
    for_lanes(fp8_block, [&](int64_t i) { strip[i] = BFloat16(value(first + i)); });
    const float scale = strip_scale(largest_in_strip(strip), narrow.range.as<Fp8Range>());
    round_strip(strip, scale, narrow.by_rows.as<uint8_t>() + row * columns + first);
    store_scale(narrow.matrix(rows, columns), narrow.by_rows.address, row, first, scale);
  }
}

}  // namespace tessera::cpu
