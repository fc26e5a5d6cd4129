#include <algorithm>
#include <utility>

#include "../parallel.hpp"
#include "run.hpp"
#include "tessera/kernels/scalar.hpp"

namespace tessera::cpu {
namespace {

using kernels::Formula;

template <class T, Formula::Kind kind>
void apply(const kernels::Pointwise& k, Range range) {
  const T *x = k.x.as<T>(), *dy = k.dy.as<T>();
  T* out = k.out.as<T>();
  const float p = k.formula.p, q = k.formula.q;
  if (!k.dy) return for_lanes(range, [=](int64_t i) { out[i] = T(scalar::value_of(kind, p, q, float(x[i]))); });
  for_lanes(range, [=](int64_t i) { out[i] = T(float(dy[i]) * scalar::slope_of(kind, p, q, float(x[i]))); });
}

// Only a constant kind vectorises.
template <class T, int... kind>
void apply_any(const kernels::Pointwise& k, Range range, std::integer_sequence<int, kind...>) {
  ((k.formula.kind == Formula::Kind{kind} ? apply<T, Formula::Kind{kind}>(k, range) : void()), ...);
}

}  // namespace

void run(const kernels::Pointwise& k) {
  with_real_type(k.type, [&]<class T>(T) {
    for_shares(k.count, 1,
               [&](Range range) { apply_any<T>(k, range, std::make_integer_sequence<int, Formula::kinds>()); });
    for (int64_t first = 0; k.sample_groups && first < k.count; first += k.count / k.samples) {
      if (k.is_padding(first)) std::fill_n(k.out.as<T>() + first, k.count / k.samples, T(0.0F));
    }
  });
}

}  // namespace tessera::cpu
