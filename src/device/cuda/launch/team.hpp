#pragma once

#include "map.hpp"
#include "row.hpp"

// The launch template for work on many lines of any length. A body's `line(team, number)` does one line, with one
// thread or with a block.
namespace tessera::cuda {

struct OneThread {
  TESSERA_DEVICE static int member() { return 0; }
  TESSERA_DEVICE static int size() { return 1; }
  template <class T, class Combine>
  TESSERA_DEVICE static T reduce(T value, Combine /*combine*/) {
    return value;
  }
};

struct WholeBlock {
  TESSERA_DEVICE static int member() { return thread_index(); }
  TESSERA_DEVICE static int size() { return block_size(); }
  template <class T, class Combine>
  TESSERA_DEVICE static T reduce(T value, Combine combine) {
    return reduce_block(value, combine);
  }
};

// A member always gets the same indices.
template <class Members>
struct Team : Members {
  template <class Visit>
  TESSERA_DEVICE void each(int64_t count, Visit visit) const {
    for (int64_t index = Members::member(); index < count; index += Members::size()) visit(index);
  }
  template <class T, class Term, class Combine>
  TESSERA_DEVICE T fold(int64_t count, T start, Term term, Combine combine) const {
    each(count, [&](int64_t index) { start = combine(start, term(index)); });
    return Members::reduce(start, combine);
  }
  template <class Term>
  TESSERA_DEVICE float sum(int64_t count, Term term) const {
    return fold(count, 0.0F, term, [](float a, float b) { return a + b; });
  }
  template <class Term>
  TESSERA_DEVICE float largest(int64_t count, Term term) const {
    return fold(count, -FLT_MAX, term, [](float a, float b) { return fmaxf(a, b); });
  }
  TESSERA_DEVICE void add(double* to, double value) const {
    if (Members::member() == 0) *to += value;
  }
  TESSERA_DEVICE void write(float* to, float value) const {
    if (Members::member() == 0) *to = value;
  }
};

template <class Body>
struct LinePerThread {
  Body body;

  template <int N>
  TESSERA_DEVICE void at(int64_t number) const {
    body.line(Team<OneThread>{}, number);
  }
};

template <class Body>
struct LinePerBlock {
  static constexpr int most_threads = 512;
  Body body;

  TESSERA_DEVICE void operator()() const { body.line(Team<WholeBlock>{}, block_index()); }
};

// A thread takes a line that is short, or whose neighbours' elements lie next to its own.
template <class Body, class Launcher>
void map_lines(Launcher& launcher, const Body& body, int64_t lines, int64_t length, bool interleaved = false) {
  if (interleaved || length < warp_size) return map_range<1>(launcher, LinePerThread<Body>{body}, {0, lines});
  using Blocks = LinePerBlock<Body>;
  launcher.launch(Blocks{body}, {lines, threads_for_row(length, 4, Blocks::most_threads), reduction_bytes});
}

template <class T>
TESSERA_DEVICE float element(const Ref& tensor, int64_t index) {
  return static_cast<float>(tensor.as<T>()[index]);
}

}  // namespace tessera::cuda
