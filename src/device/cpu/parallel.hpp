#pragma once

#include <omp.h>

#include <cstdint>
#include <exception>
#include <string_view>

#include "tessera/core/arithmetic.hpp"

// Threads and vector code. Work is cut into parts by its size and the thread count alone, so that sums repeat.
namespace tessera::cpu {

enum class VectorLevel : uint8_t { baseline, avx2, avx512 };

// The best that this processor has. A test may lower it.
VectorLevel& vector_level();
std::string_view name_of(VectorLevel level);

// Whether bf16 matmuls use AVX512-BF16, which multiplies two pairs of them in each lane.
bool multiplies_pairs();

// In its scope, the thread flushes denormal numbers to zero: some processors need a hundred cycles for each.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  [[maybe_unused]] unsigned saved_ = 0;
};

// The same for the whole team, around a library's own parallel regions.
class TeamFlushesDenormals {
 public:
  TeamFlushesDenormals();
  ~TeamFlushesDenormals();
  TeamFlushesDenormals(const TeamFlushesDenormals&) = delete;
  TeamFlushesDenormals& operator=(const TeamFlushesDenormals&) = delete;
};

// Flattening compiles the body, and all that it calls inline, once for each instruction set.
template <VectorLevel level, class Body>
  requires(level == VectorLevel::baseline)
[[gnu::flatten]] void run_at(const Body& body) {
  body();
}

#ifdef __x86_64__
template <VectorLevel level, class Body>
  requires(level == VectorLevel::avx2)
[[gnu::flatten, gnu::target("avx2,fma")]] void run_at(const Body& body) {
  body();
}

template <VectorLevel level, class Body>
  requires(level == VectorLevel::avx512)
[[gnu::flatten, gnu::target("avx2,fma,avx512f,avx512vl,avx512bw,avx512dq")]] void run_at(const Body& body) {
  body();
}
#endif

// Calls body<level>() with the level in use.
template <class Body>
void with_vector_level(const Body& body) {
#ifdef __x86_64__
  if (vector_level() == VectorLevel::avx512) return body.template operator()<VectorLevel::avx512>();
  if (vector_level() == VectorLevel::avx2) return body.template operator()<VectorLevel::avx2>();
#endif
  body.template operator()<VectorLevel::baseline>();
}

template <class Body>
void run_part(const Body& body, int64_t part) {
  const FlushDenormals flush;
  with_vector_level([&]<VectorLevel level>() { run_at<level>([&body, part] { body(part); }); });
}

inline int team_size() { return omp_get_max_threads(); }

// Small work stays on one thread, since waking the team would take longer.
inline int64_t parts_for(int64_t elements) { return elements < 16384 ? 1 : team_size(); }

// Calls body(part) for each part. The whole team starts even for fewer parts, because OpenMP ends the threads that a
// region leaves out.
template <class Body>
void for_parts(int64_t parts, const Body& body) {
  std::exception_ptr failure;
#pragma omp parallel for schedule(static) if (parts > 1)
  for (int64_t part = 0; part < parts; ++part) {
    try {
      run_part(body, part);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// Calls body(range) for each thread's share of the items, which have `width` elements each.
template <class Body>
void for_shares(int64_t items, int64_t width, const Body& body) {
  const int64_t parts = parts_for(items * width);
  for_parts(parts, [&](int64_t part) { body(share(items, parts, part)); });
}

template <class Body>
void for_rows(int64_t rows, int64_t width, const Body& body) {
  for_shares(rows, width, [&](Range range) {
    for (int64_t row = range.begin; row < range.end; ++row) body(row);
  });
}

// Calls body(index) for independent indices, several at a time. The copy of the body keeps its captures in registers.
template <class Body>
void for_lanes(Range range, Body body) {
#pragma omp simd
  for (int64_t index = range.begin; index < range.end; ++index) body(index);
}

template <class Body>
void for_lanes(int64_t count, Body body) {
  for_lanes(Range{0, count}, body);
}

// For short rows, and a body that may run twice: the last vector overlaps the one before it and leaves no scalar
// remainder.
template <int64_t lanes = 16, class Body>
void for_overlapping_lanes(int64_t count, const Body& body) {
  if constexpr (lanes >= 4) {
    if (count < lanes) return for_overlapping_lanes<lanes / 2>(count, body);
    for (int64_t first = 0; first < count; first += lanes) {
      for_lanes(lanes, [=, start = std::min(first, count - lanes)](int64_t lane) { body(start + lane); });
    }
  } else {
    for (int64_t index = 0; index < count; ++index) body(index);
  }
}

template <class Body>
void for_elements(int64_t count, const Body& body) {
  for_shares(count, 1, [&](Range range) { for_lanes(range, body); });
}

// The sum of term(index), in a fixed order. OpenMP's reduction would add up its lanes one by one.
template <class Term>
auto sum_lanes(int64_t count, Term term) {
  constexpr int64_t lanes = 16;
  decltype(term(0)) sums[lanes] = {}, rest = 0;
  int64_t first = 0;
  for (; first + lanes <= count; first += lanes) {
    for_lanes(lanes, [&sums, term, first](int64_t lane) { sums[lane] += term(first + lane); });
  }
  for (; first < count; ++first) rest += term(first);
#pragma GCC unroll 4
  for (int64_t half = lanes / 2; half > 0; half /= 2) {
    for_lanes(half, [&sums, half](int64_t lane) { sums[lane] += sums[lane + half]; });
  }
  return sums[0] + rest;
}

// The same in blocks, so that the many small terms of a long sum are not rounded away.
template <class Term>
double long_sum(int64_t count, Term term) {
  constexpr int64_t block = 1024;
  double total = 0;
  for (int64_t first = 0; first < count; first += block) {
    total += sum_lanes(std::min(block, count - first), [=](int64_t i) { return term(first + i); });
  }
  return total;
}

}  // namespace tessera::cpu
