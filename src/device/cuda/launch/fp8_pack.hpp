#pragma once

#include <cmath>

#include "pack.hpp"
#include "tessera/kernels/fp8.hpp"

// Neighbouring 8-bit values of a thread. The lanes that hold one strip of 128 are neighbours too, and call together.
namespace tessera::cuda {

template <int N>
struct alignas(N) Fp8Pack {
  uint32_t word[N / 4];
};

template <int N>
TESSERA_DEVICE Fp8Pack<N> to_fp8(const Floats<N>& values, float scale) {
  const float factor = scalar::inverse_of_scale(scale);
  Fp8Pack<N> pack;
  TESSERA_UNROLL
  for (int i = 0; i < N; i += 4) {
    pack.word[i / 4] = round_fp8_pair(values[i] * factor, values[i + 1] * factor) |
                       round_fp8_pair(values[i + 2] * factor, values[i + 3] * factor) << 16;
  }
  return pack;
}

// Without their scale.
template <int N>
TESSERA_DEVICE Floats<N> widen(const Fp8Pack<N>& pack) {
  Floats<N> values;
  TESSERA_UNROLL
  for (int i = 0; i < N; i += 2)
    widen_fp8_pair(static_cast<uint16_t>(pack.word[i / 4] >> 8 * (i % 4)), values[i], values[i + 1]);
  return values;
}

template <int N>
TESSERA_DEVICE float largest_of(const Floats<N>& values) {
  float largest = 0;
  TESSERA_UNROLL
  for (int i = 0; i < N; ++i) largest = fmaxf(largest, fabsf(values[i]));
  return largest;
}

template <int lanes>
TESSERA_DEVICE float largest_among(float value) {
  TESSERA_UNROLL
  for (int mask = lanes / 2; mask > 0; mask /= 2) value = fmaxf(value, shuffle(value, mask));
  return value;
}

// One thread's part in rounding a matrix, strip by strip.
class StripWriter {
 public:
  // Without `data` nothing is stored.
  TESSERA_DEVICE StripWriter(const Fp8Matrix& matrix, void* data, Fp8Range* range, float tile_scale = 0)
      : matrix_(matrix), data_(data), range_(range), scale_(range != nullptr ? range->scale : tile_scale) {}

  template <int N>
  TESSERA_DEVICE Fp8Pack<N> write(int64_t row, int64_t column, const Floats<N>& values) {
    const float own = largest_of(values);
    largest_ = fmaxf(largest_, own);
    if (matrix_.scales == Fp8Scales::strips) scale_ = scalar::fp8_scale(largest_among<fp8_block / N>(own));
    const Fp8Pack<N> pack = to_fp8(values, scale_);
    if (data_ != nullptr) store_strip(matrix_, data_, row, column, pack, scale_);
    return pack;
  }
  // Of the last strip.
  TESSERA_DEVICE float scale() const { return scale_; }

  TESSERA_DEVICE void finish() const {
    if (range_ == nullptr) return;
    const float largest = largest_among<warp_size>(largest_);
    if (thread_index() % warp_size != 0) return;
    raise_to(&range_->largest, largest);
    if (largest > scale_ * fp8_largest) raise_to(&range_->overflow, INFINITY);
  }

  // Of the threads that share a scale, the first stores it.
  template <int N>
  TESSERA_DEVICE static void store_strip(const Fp8Matrix& matrix, void* data, int64_t row, int64_t column,
                                         const Fp8Pack<N>& pack, float scale) {
    write_aligned(static_cast<uint8_t*>(data) + row * matrix.columns + column, pack);
    const int64_t within = matrix.scales == Fp8Scales::strips  ? column & (fp8_block - 1)
                           : matrix.scales == Fp8Scales::tiles ? (row | column) & (fp8_block - 1)
                                                               : row | column;
    if (within == 0) *matrix.scale(data, row, column) = scale;
  }

 private:
  Fp8Matrix matrix_;
  void* data_;
  Fp8Range* range_;
  float scale_, largest_ = 0;
};

}  // namespace tessera::cuda
