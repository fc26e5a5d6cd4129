#pragma once

#include "pack.hpp"
#include "tessera/core/arithmetic.hpp"

// The launch template for work in which threads are independent. A body's `at<N>(i)` does elements i to i + N - 1.
namespace tessera::cuda {

template <class Body, int N>
struct MapKernel {
  static constexpr int most_threads = 256;
  Body body;
  Range elements;

  TESSERA_DEVICE void operator()() const {
    const int64_t index = elements.begin + (block_index() * most_threads + thread_index()) * N;
    if (index < elements.end) body.template at<N>(index);
  }
};

template <int N, class Body, class Launcher>
void map_range(Launcher& launcher, const Body& body, Range elements) {
  using Map = MapKernel<Body, N>;
  if (elements.empty()) return;
  launcher.launch(Map{body, elements}, {ceil_divide(elements.size() / N, Map::most_threads), Map::most_threads});
}

// In packs of N if they are `possible`, and what is left one by one.
template <int N, class Body, class Launcher>
void map(Launcher& launcher, const Body& body, int64_t count, bool possible) {
  const int64_t packed = possible ? count / N * N : 0;
  map_range<N>(launcher, body, {0, packed});
  map_range<1>(launcher, body, {packed, count});
}

struct Place {
  int64_t row, column;
};

// A GPU divides 64-bit numbers in software, at several times the cost of 32-bit ones.
TESSERA_DEVICE Place place_of(int64_t index, int64_t columns) {
  const bool narrow = (index | columns) >> 32 == 0;
  const int64_t row = narrow ? int64_t{static_cast<uint32_t>(index) / static_cast<uint32_t>(columns)} : index / columns;
  return {row, index - row * columns};
}

// For a body of one type, whose packs must not straddle the end of a row.
template <template <class> class Body, class K, class Launcher>
void map_rows(Launcher& launcher, const K& k, DType type, int64_t rows, int64_t columns, bool operands_aligned) {
  with_real_type(type, [&]<class T>(T) {
    map<pack_size<T>>(launcher, Body<T>{k}, rows * columns, operands_aligned && columns % pack_size<T> == 0);
  });
}

}  // namespace tessera::cuda
