#pragma once

#include "../../launch/map.hpp"
#include "tessera/kernels/grids/resample.hpp"

namespace tessera::cuda {

template <class T>
struct ResampleBody {
  kernels::Resample k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Place in_row = place_of(index, k.shape.inner), along = place_of(in_row.row, k.out_length);
    const T* line = k.in.as<T>() + along.row * k.shape.length * k.shape.inner + in_row.column;
    const int64_t j = along.column;
    const bool copied = j >= k.copied.begin && j < k.copied.end;
    k.out.as<T>()[index] = copied ? line[(k.first_copied + j - k.copied.begin) * k.shape.inner] : T(k.mixed(line, j));
  }
};

template <class Launcher>
void run(const kernels::Resample& k, Launcher& launcher) {
  with_real_type(k.shape.type, [&]<class T>(T) {
    map_range<1>(launcher, ResampleBody<T>{k}, {0, k.out_shape().elements()});
  });
}

}  // namespace tessera::cuda
