#include <algorithm>

#include "../tiles/staging.hpp"
#include "run.hpp"

namespace tessera::cpu {
namespace {

using kernels::StridedLoops;

template <int64_t value>
using Fixed = std::integral_constant<int64_t, value>;

// Calls body(stride of a, stride of b), with constants for the usual ones, since only those vectorise.
template <class Body>
void with_strides(const StridedLoops::Loop& loop, const Body& body) {
  if (loop.a == 1 && loop.b == 0) return body(Fixed<1>{}, Fixed<0>{});
  if (loop.a == 1 && loop.b == 1) return body(Fixed<1>{}, Fixed<1>{});
  if (loop.a == 0 && loop.b == 0) return body(Fixed<0>{}, Fixed<0>{});
  body(loop.a, loop.b);
}

// Calls body(offsets, first element of the result, count) for pieces of the innermost loop. Each turn costs `weight`.
template <class Body>
void for_runs(const StridedLoops& nest, int64_t longest, int64_t weight, const Body& body) {
  const StridedLoops outer = nest.without_last();
  const StridedLoops::Loop inner = nest.last();
  const int64_t pieces = ceil_divide(inner.size, longest);
  for_rows(outer.turns() * pieces, std::min(inner.size, longest) * weight, [&](int64_t item) {
    const int64_t row = item / pieces, first = item % pieces * longest;
    const StridedLoops::Offsets start = outer.at(row);
    body(StridedLoops::Offsets{start.a + first * inner.a, start.b + first * inner.b}, row * inner.size + first,
         std::min(longest, inner.size - first));
  });
}

bool transposes(const kernels::Broadcast& k) {
  return !k.b && k.factor == 1 && k.type == DType::f32 && k.loops.last().a > 1 && k.loops.without_last().last().a == 1;
}

void transpose(const kernels::Broadcast& k) {
  const StridedLoops::Loop columns = k.loops.last();
  for_runs(k.loops.without_last(), 64, columns.size, [&](StridedLoops::Offsets start, int64_t row, int64_t rows) {
    stage(rows, columns.size, Factor<float>{{k.a.as<float>() + start.a, columns.a}, true},
          {k.out.as<float>() + row * columns.size, columns.size});
  });
}

template <class T>
void sum_runs(const kernels::Reduce& k) {
  const StridedLoops outer = k.summed.without_last();
  const StridedLoops::Loop inner = k.summed.last();
  for_rows(k.kept.turns(), k.summed.turns(), [&](int64_t result) {
    const StridedLoops::Offsets start = k.kept.at(result);
    double sum = 0;
    for (int64_t turn = 0; turn < outer.turns(); ++turn) {
      const StridedLoops::Offsets more = outer.at(turn);
      const T* a = k.a.as<T>() + start.a + more.a;
      if (!k.b) {
        sum += long_sum(inner.size, [=](int64_t i) { return float(a[i]); });
        continue;
      }
      with_strides(inner, [&, b = k.b.as<T>() + start.b + more.b](auto, auto b_stride) {
        sum += long_sum(inner.size, [=](int64_t i) { return float(a[i]) * float(b[i * b_stride]); });
      });
    }
    k.out.as<T>()[result] = T(static_cast<float>(sum * k.factor));
  });
}

template <class T>
void sum_across(const kernels::Reduce& k) {
  constexpr int64_t block = 256;
  for_runs(k.kept, block, k.summed.turns(), [&](StridedLoops::Offsets start, int64_t first, int64_t count) {
    double sums[block] = {};
    for (int64_t turn = 0; turn < k.summed.turns(); ++turn) {
      const StridedLoops::Offsets more = k.summed.at(turn);
      with_strides(k.kept.last(), [&, a = k.a.as<T>() + start.a + more.a](auto a_stride, auto b_stride) {
        if (!k.b) return for_lanes(count, [=, &sums](int64_t i) { sums[i] += float(a[i * a_stride]); });
        for_lanes(count, [=, &sums, b = k.b.as<T>() + start.b + more.b](int64_t i) {
          sums[i] += float(a[i * a_stride]) * float(b[i * b_stride]);
        });
      });
    }
    for (int64_t i = 0; i < count; ++i) k.out.as<T>()[first + i] = T(static_cast<float>(sums[i] * k.factor));
  });
}

}  // namespace

void run(const kernels::Broadcast& k) {
  if (transposes(k)) return transpose(k);
  with_real_type(k.type, [&]<class T>(T) {
    for_runs(k.loops, 4096, 1, [&](StridedLoops::Offsets start, int64_t first, int64_t count) {
      with_strides(k.loops.last(), [&, out = k.out.as<T>() + first](auto a_stride, auto b_stride) {
        const auto a = [=, from = k.a.as<T>() + start.a, factor = k.factor](int64_t i) {
          return factor * float(from[i * a_stride]);
        };
        if (!k.b) return for_lanes(count, [=](int64_t i) { out[i] = T(a(i)); });
        const T* b = k.b.as<T>() + start.b;
        if (k.multiplies) return for_lanes(count, [=](int64_t i) { out[i] = T(a(i) * float(b[i * b_stride])); });
        for_lanes(count, [=](int64_t i) { out[i] = T(a(i) + float(b[i * b_stride])); });
      });
    });
  });
}

void run(const kernels::Reduce& k) {
  with_real_type(k.type, [&]<class T>(T) { k.sums_runs() ? sum_runs<T>(k) : sum_across<T>(k); });
}

}  // namespace tessera::cpu
