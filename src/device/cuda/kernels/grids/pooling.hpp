#pragma once

#include "../activation.hpp"
#include "plain_windows.hpp"
#include "tessera/kernels/grids/pooling.hpp"

namespace tessera::cuda {

template <class Launcher>
void run(const kernels::Pooling& k, Launcher& launcher) {
  run_windows(launcher, {.work = WindowWork::pooling, .shape = k.shape, .maximum = k.maximum, .x = k.x, .y = k.y});
}

template <class Launcher>
void run(const kernels::PoolingBackward& k, Launcher& launcher) {
  run_windows(launcher, {.work = WindowWork::pooling_gradient,
                         .shape = k.shape,
                         .maximum = k.maximum,
                         .x = k.x,
                         .y = k.y,
                         .dx = k.dx,
                         .dy = k.dy});
  if (k.rectified) run(relu_gradient_after(k), launcher);
}

// A thread for each pixel of the small image.
template <class T>
struct UpsampleBody {
  kernels::Upsample k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Place small = place_of(index, k.columns);
    float sum = 0;
    for (int64_t down = 0; down < k.scale; ++down) {
      const int64_t start = ((small.row * k.scale + down) * k.columns + small.column) * k.scale;
      for (int64_t large = start; large < start + k.scale; ++large) {
        if (k.backward) {
          sum += element<T>(k.in, large);
        } else {
          k.out.as<T>()[large] = k.in.as<T>()[index];
        }
      }
    }
    if (k.backward) k.out.as<T>()[index] = T(sum);
  }
};

template <class Launcher>
void run(const kernels::Upsample& k, Launcher& launcher) {
  with_real_type(k.type, [&]<class T>(T) { map_range<1>(launcher, UpsampleBody<T>{k}, {0, k.rows * k.columns}); });
}

}  // namespace tessera::cuda
