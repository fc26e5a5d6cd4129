#pragma once

#include "../launch/team.hpp"
#include "tessera/kernels/scalar.hpp"

namespace tessera::cuda {

// All threads take the same branch, so one kernel serves every formula.
template <class T>
struct PointwiseBody {
  kernels::Pointwise k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const kernels::Formula& f = k.formula;
    const float x = element<T>(k.x, index);
    k.out.as<T>()[index] = T(k.is_padding(index) ? 0.0F
                             : k.dy              ? element<T>(k.dy, index) * scalar::slope_of(f.kind, f.p, f.q, x)
                                                 : scalar::value_of(f.kind, f.p, f.q, x));
  }
};

template <class Launcher>
void run(const kernels::Pointwise& k, Launcher& launcher) {
  with_real_type(k.type, [&]<class T>(T) { map_range<1>(launcher, PointwiseBody<T>{k}, {0, k.count}); });
}

}  // namespace tessera::cuda
