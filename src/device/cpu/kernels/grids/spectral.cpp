#include <algorithm>

#include "../../parallel.hpp"
#include "../run.hpp"

// Vectors run along the modes.
namespace tessera::cpu {
namespace {

using kernels::MixModes;

constexpr int64_t lanes = 16, tile_rows = 4;

// Some rows of one column of the result, for `count` modes from `first` on.
template <MixModes::Result result, class Count>
void mix_tile(const MixModes::Product& p, int64_t modes, Range rows, int64_t column, int64_t first, Count count) {
  constexpr bool into_weights = result == MixModes::Result::weight;
  constexpr int64_t step = into_weights ? 1 : 2;
  constexpr float a_sign = into_weights ? -1 : 1, b_sign = result == MixModes::Result::x ? -1 : 1;
  const int64_t b_imaginary = into_weights ? modes : 1;
  float real[tile_rows][lanes] = {}, imaginary[tile_rows][lanes] = {};
  for (int64_t term = 0; term < p.k; ++term) {
    float b_real[lanes], b_other[lanes];
    for_lanes(count, [&, b = p.b.at(term, column) + first * step](int64_t i) {
      b_real[i] = b[i * step];
      b_other[i] = b_sign * b[i * step + b_imaginary];
    });
#pragma GCC unroll 4
    for (int64_t r = 0; r < tile_rows; ++r) {
      // A short tile repeats its last row.
      for_lanes(count, [&, a = p.a.at(std::min(rows.begin + r, rows.end - 1), term) + first](int64_t i) {
        real[r][i] += a[i] * b_real[i] - a_sign * a[i + modes] * b_other[i];
        imaginary[r][i] += a[i] * b_other[i] + a_sign * a[i + modes] * b_real[i];
      });
    }
  }
  for (int64_t r = 0; r < rows.size(); ++r) {
    for_lanes(count, [&, c = p.c.at(rows.begin + r, column) + first * (into_weights ? 2 : 1)](int64_t i) {
      if constexpr (into_weights) {
        c[2 * i] += real[r][i];
        c[2 * i + 1] += imaginary[r][i];
      } else {
        c[i] = real[r][i];
        c[i + modes] = imaginary[r][i];
      }
    });
  }
}

template <MixModes::Result result>
void mix(const MixModes& k) {
  const MixModes::Product p = k.product();
  for_rows(ceil_divide(k.modes, lanes) * p.n, lanes * p.m * p.k, [&](int64_t item) {
    const int64_t first = item / p.n * lanes, column = item % p.n;
    for (int64_t row = 0; row < p.m; row += tile_rows) {
      const Range rows{row, std::min(row + tile_rows, p.m)};
      if (first + lanes <= k.modes) {
        mix_tile<result>(p, k.modes, rows, column, first, std::integral_constant<int64_t, lanes>());
      } else {
        mix_tile<result>(p, k.modes, rows, column, first, k.modes - first);
      }
    }
  });
}

}  // namespace

void run(const kernels::MixModes& k) {
  using enum MixModes::Result;
  if (k.result == y) return mix<y>(k);
  k.result == x ? mix<x>(k) : mix<weight>(k);
}

}  // namespace tessera::cpu
