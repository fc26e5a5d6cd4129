#pragma once

#include "../../launch/map.hpp"
#include "tessera/kernels/grids/spectral.hpp"

namespace tessera::cuda {

// A thread for each complex result. Neighbours take neighbouring modes.
struct MixModesBody {
  kernels::MixModes::Product p;
  int64_t modes;
  bool into_weights;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Place in_vector = place_of(index, modes), place = place_of(in_vector.row, p.n);
    const int64_t mode = in_vector.column;
    float real = 0, imaginary = 0;
    for (int64_t term = 0; term < p.k; ++term) {
      const float* a = p.a.at(place.row, term) + mode;
      const float* b = p.b.at(term, place.column) + (into_weights ? mode : 2 * mode);
      const float a_other = p.a.sign * a[modes], b_other = p.b.sign * b[into_weights ? modes : 1];
      real += a[0] * b[0] - a_other * b_other;
      imaginary += a[0] * b_other + a_other * b[0];
    }
    float* c = p.c.at(place.row, place.column);
    if (into_weights) {
      c[2 * mode] += real;
      c[2 * mode + 1] += imaginary;
    } else {
      c[mode] = real;
      c[mode + modes] = imaginary;
    }
  }
};

template <class Launcher>
void run(const kernels::MixModes& k, Launcher& launcher) {
  const MixModesBody body{k.product(), k.modes, k.result == kernels::MixModes::Result::weight};
  map_range<1>(launcher, body, {0, body.p.m * body.p.n * k.modes});
}

}  // namespace tessera::cuda
