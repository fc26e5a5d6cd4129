#include <algorithm>

#include "../parallel.hpp"
#include "run.hpp"

namespace tessera::cpu {
namespace {

template <class T, class Scale>
void enlarge_row(const T* in, T* out, int64_t columns, Scale scale) {
  for_lanes(columns, [=](int64_t c) {
    for (int64_t across = 0; across < scale; ++across) out[c * scale + across] = in[c];
  });
  for (int64_t down = 1; down < scale; ++down) std::copy_n(out, columns * scale, out + down * columns * scale);
}

template <class T, class Scale>
void sum_squares(const T* in, T* out, int64_t columns, Scale scale) {
  for_lanes(columns, [=](int64_t c) {
    const int64_t side = scale;
    float sum = 0;
#pragma GCC unroll 2
    for (int64_t down = 0; down < side; ++down) {
#pragma GCC unroll 2
      for (int64_t across = 0; across < side; ++across) sum += float(in[(down * columns + c) * scale + across]);
    }
    out[c] = T(sum);
  });
}

}  // namespace

void run(const kernels::Upsample& k) {
  const int64_t large = k.columns * k.scale * k.scale;
  const auto resize = [&](auto scale) {
    with_real_type(k.type, [&]<class T>(T) {
      for_rows(k.rows, large, [&](int64_t row) {
        if (k.backward)
          return sum_squares(k.in.as<T>() + row * large, k.out.as<T>() + row * k.columns, k.columns, scale);
        enlarge_row(k.in.as<T>() + row * k.columns, k.out.as<T>() + row * large, k.columns, scale);
      });
    });
  };
  // Only a constant scale vectorises.
  k.scale == 2 ? resize(std::integral_constant<int64_t, 2>{}) : resize(k.scale);
}

}  // namespace tessera::cpu
