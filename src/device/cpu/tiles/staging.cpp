#include "staging.hpp"

#include <utility>

#include "vectors.hpp"

namespace tessera::cpu {
namespace {

// Dealing the lanes of rows i and i + lanes / 2 out alternately, log2(lanes) times, transposes a square.
template <int lanes, class Rows, int... lane>
void transpose_square(Rows from, Matrix<float> to, std::integer_sequence<int, lane...>) {
  using L = Lanes<lanes>;
  typename L::Floats rows[lanes], dealt[lanes];
#pragma GCC unroll 16
  for (int r = 0; r < lanes; ++r) L::load(from[r], rows[r]);
#pragma GCC unroll 4
  for (int round = 1; round < lanes; round *= 2) {
#pragma GCC unroll 8
    for (int r = 0; r < lanes / 2; ++r) {
      const auto &upper = rows[r], &lower = rows[r + lanes / 2];
      dealt[2 * r] = __builtin_shufflevector(upper, lower, (lane / 2 + lane % 2 * lanes)...);
      dealt[2 * r + 1] = __builtin_shufflevector(upper, lower, (lanes / 2 + lane / 2 + lane % 2 * lanes)...);
    }
#pragma GCC unroll 16
    for (int r = 0; r < lanes; ++r) rows[r] = dealt[r];
  }
#pragma GCC unroll 16
  for (int r = 0; r < lanes; ++r) L::store(rows[r], to[r]);
}

// The last square of a row or column overlaps the one before it.
template <int lanes, class Rows>
void transpose(int64_t rows, int64_t columns, Rows from, Matrix<float> to) {
  if (rows < lanes || columns < lanes) {
    if constexpr (lanes > 4) return transpose<lanes / 2>(rows, columns, from, to);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) to[row][column] = float(from[column][row]);
    }
    return;
  }
  for (int64_t next_column = 0; next_column < columns; next_column += lanes) {
    for (int64_t next_row = 0; next_row < rows; next_row += lanes) {
      const int64_t row = std::min(next_row, rows - lanes), column = std::min(next_column, columns - lanes);
      transpose_square<lanes>(from.from(column, row), to.from(row, column), std::make_integer_sequence<int, lanes>());
    }
  }
}

template <class T>
void stage_any(int64_t rows, int64_t columns, Factor<T> from, Matrix<float> to) {
  with_vector_level([&]<VectorLevel level>() {
    run_at<level>([&] {
      if (from.transposed) return transpose<lanes_of(level)>(rows, columns, from.stored, to);
      convert(rows, columns, from.stored, to);
    });
  });
}

}  // namespace

void stage(int64_t rows, int64_t columns, Factor<float> from, Matrix<float> to) { stage_any(rows, columns, from, to); }

void stage(int64_t rows, int64_t columns, Factor<BFloat16> from, Matrix<float> to) {
  stage_any(rows, columns, from, to);
}

void stage(int64_t rows, int64_t columns, Factor<Zipped> from, Matrix<float> to) { stage_any(rows, columns, from, to); }

}  // namespace tessera::cpu
