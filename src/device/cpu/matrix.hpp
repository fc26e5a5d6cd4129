#pragma once

#include <cstdint>
#include <type_traits>

#include "parallel.hpp"
#include "tessera/core/dtype.hpp"

// Pieces of row-major matrices, for one thread.
namespace tessera::cpu {

template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t stride = 0;

  T* operator[](int64_t row) const { return data + row * stride; }
  // An absent matrix stays absent.
  Matrix from(int64_t row, int64_t column) const { return {data ? data + row * stride + column : data, stride}; }
};

// Two bf16 matrices read as one, each of whose floats holds the bits of both their elements.
struct Zipped {
  struct Row {
    const BFloat16 *first, *second;
    uint32_t kept;

    float operator[](int64_t i) const {
      return same_bits<float>((first[i].bits | uint32_t{second[i].bits} << 16) & kept);
    }
  };

  Matrix<BFloat16> first;
  int64_t distance;  // To the second matrix. With 0, that one is all zeros.

  Row operator[](int64_t row) const { return {first[row], first[row] + distance, distance == 0 ? 0xffffU : ~0U}; }
  Zipped from(int64_t row, int64_t column) const { return {first.from(row, column), distance}; }
};

// A stored matrix as a factor of a matmul.
template <class T>
struct Factor {
  std::conditional_t<std::is_same_v<T, Zipped>, Zipped, Matrix<T>> stored;
  bool transposed = false;

  Factor from(int64_t row, int64_t column) const {
    return {transposed ? stored.from(column, row) : stored.from(row, column), transposed};
  }
};

template <class Row, class To>
void convert(int64_t count, Row from, To* to) {
  for_lanes(count, [=](int64_t i) { to[i] = To(float(from[i])); });
}

template <class Rows, class To>
void convert(int64_t rows, int64_t columns, Rows from, Matrix<To> to) {
  for (int64_t row = 0; row < rows; ++row) convert(columns, from[row], to[row]);
}

template <class T>
void add_to(int64_t count, const T* terms, float* sums) {
  for_lanes(count, [=](int64_t i) { sums[i] += float(terms[i]); });
}

}  // namespace tessera::cpu
