#pragma once

#include <cfloat>
#include <cmath>

#include "pack.hpp"
#include "tessera/core/arithmetic.hpp"
#include "tessera/kernels/scalar.hpp"

// For kernels in which a block of threads reduces a row. The order of every sum is fixed by the block's size.
namespace tessera::cuda {

// At the start of shared memory: a double, or two floats, for each warp.
inline constexpr int reduction_bytes = warp_size * sizeof(double);

// Whole warps that take `per_thread` packs each.
inline int threads_for_row(int64_t packs, int per_thread, int most_threads) {
  return static_cast<int>(std::min<int64_t>(round_up(ceil_divide(packs, per_thread), warp_size), most_threads));
}

TESSERA_DEVICE Floats<2> shuffle(Floats<2> pair, int mask) { return {shuffle(pair[0], mask), shuffle(pair[1], mask)}; }

// Every thread of the block calls this, and all get the same bits.
template <class T, class Combine>
TESSERA_DEVICE T reduce_block(T value, Combine combine) {
  TESSERA_UNROLL
  for (int mask = warp_size / 2; mask > 0; mask /= 2) value = combine(value, shuffle(value, mask));
  T* of_warp = reinterpret_cast<T*>(shared_memory());
  if (thread_index() % warp_size == 0) of_warp[thread_index() / warp_size] = value;
  barrier();
  value = of_warp[0];
  for (int warp = 1; warp < block_size() / warp_size; ++warp) value = combine(value, of_warp[warp]);
  barrier();
  return value;
}

template <class T>
TESSERA_DEVICE T sum_block(T value) {
  return reduce_block(value, [](T a, T b) { return a + b; });
}

// A thread's share of a row. Its first packs have slots, whose values stay in registers from one sweep to the next.
// Only in very wide rows are there others, which each sweep reads again.
template <int N>
struct RowShare {
  static constexpr int slots = 2;
  int64_t width;

  template <class Visit>
  TESSERA_DEVICE void held(Visit visit) const {
    TESSERA_UNROLL
    for (int slot = 0; slot < slots; ++slot) {
      if (column(slot) < width) visit(slot, column(slot));
    }
  }
  template <class Visit>
  TESSERA_DEVICE void others(Visit visit) const {
    for (int64_t at = column(slots); at < width; at += int64_t{block_size()} * N) visit(at);
  }
  template <class Value, class Read, class Visit>
  TESSERA_DEVICE void axis(const Value (&values)[slots], Read read, Visit visit) const {
    held([&](int slot, int64_t at) { visit(values[slot], at); });
    others([&](int64_t at) { visit(read(at), at); });
  }

 private:
  TESSERA_DEVICE static int column(int slot) { return (slot * block_size() + thread_index()) * N; }
};

// The denominator of a softmax, formed in one pass: the sum of exp(x - largest).
struct Normaliser {
  float largest = -FLT_MAX;
  float sum = 0;

  template <int N>
  TESSERA_DEVICE void include(const Floats<N>& values) {
    const float before = largest;
    for (int i = 0; i < N; ++i) largest = fmaxf(largest, values[i]);
    sum *= scalar::exp(before - largest);
    for (int i = 0; i < N; ++i) sum += scalar::exp(values[i] - largest);
  }
  TESSERA_DEVICE Normaliser of_block() const {
    const float overall = reduce_block(largest, [](float a, float b) { return fmaxf(a, b); });
    return {overall, sum_block(sum * scalar::exp(largest - overall))};
  }
};

}  // namespace tessera::cuda
