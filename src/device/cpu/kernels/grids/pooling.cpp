#include "pooling.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "../../parallel.hpp"
#include "../run.hpp"

namespace tessera::cpu {
namespace {

// Calls body(where the two rows start in x, where their row starts in y).
template <class Body>
void for_row_pairs(const kernels::WindowShape& s, int64_t plane, const Body& body) {
  const int64_t rows = s.rows().size / 2, columns = s.columns().size / 2;
  for (int64_t row = 0; row < rows; ++row)
    body((plane * s.rows().size + 2 * row) * s.columns().size, (plane * rows + row) * columns);
}

template <class Body>
void for_planes(const kernels::WindowShape& s, const Body& body) {
  with_real_type(s.type, [&](auto zero) {
    for_rows(s.samples * s.channels, s.x().inner, [&](int64_t plane) { body(zero, plane); });
  });
}

// Keeps a NaN. A branch for it would stop the loops from vectorising.
float larger(float a, float b) {
  const uint32_t nan_bits = 0U - static_cast<uint32_t>(std::isnan(b));
  return same_bits<float>(same_bits<uint32_t>(b > a ? b : a) | nan_bits);
}

template <class T, class Scale>
void enlarge_row(const T* in, T* out, int64_t columns, Scale scale) {
  for_lanes(columns, [=](int64_t c) {
    for (int64_t across = 0; across < scale; ++across) out[c * scale + across] = in[c];
  });
  for (int64_t down = 1; down < scale; ++down) std::copy_n(out, columns * scale, out + down * columns * scale);
}

template <class T, class Scale>
void sum_blocks(const T* in, T* out, int64_t columns, Scale scale) {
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

bool is_2x2(const kernels::WindowShape& shape) {
  return !shape.has_depth() && shape.rows() == kernels::WindowAxis{shape.rows().size, 2, 2, 0} &&
         shape.columns() == kernels::WindowAxis{shape.columns().size, 2, 2, 0};
}

void pool_2x2(const kernels::Pooling& k) {
  const int64_t width = k.shape.columns().size;
  for_planes(k.shape, [&]<class T>(T, int64_t plane) {
    for_row_pairs(k.shape, plane, [&](int64_t large, int64_t small) {
      const auto pool = [&](auto combine) {
        for_overlapping_lanes(width / 2, [=, top = k.x.as<T>() + large, y = k.y.as<T>() + small](int64_t c) {
          const T* bottom = top + width;
          y[c] = T(combine(float(top[2 * c]), float(top[2 * c + 1]), float(bottom[2 * c]), float(bottom[2 * c + 1])));
        });
      };
      if (k.maximum) return pool([](float a, float b, float c, float d) { return larger(larger(a, b), larger(c, d)); });
      pool([](float a, float b, float c, float d) { return (a + b + c + d) / 4; });
    });
  });
}

void pool_2x2(const kernels::PoolingBackward& k) {
  const int64_t height = k.shape.rows().size, width = k.shape.columns().size;
  const float least_passed = k.rectified ? 0 : -std::numeric_limits<float>::infinity();
  for_planes(k.shape, [&]<class T>(T, int64_t plane) {
    // An odd row or column is in no window.
    if (height % 2 + width % 2 > 0) std::fill_n(k.dx.as<T>() + plane * height * width, height * width, T(0.0F));
    for_row_pairs(k.shape, plane, [&](int64_t large, int64_t small) {
      const T* dy = k.dy.as<T>() + small;
      T* top = k.dx.as<T>() + large;
      const auto spread = [=](int64_t c, float first, float second, float third, float fourth) {
        top[2 * c] = T(first);
        top[2 * c + 1] = T(second);
        top[width + 2 * c] = T(third);
        top[width + 2 * c + 1] = T(fourth);
      };
      if (!k.maximum) {
        return for_overlapping_lanes(width / 2, [=](int64_t c) {
          const float share = float(dy[c]) / 4;
          spread(c, share, share, share, share);
        });
      }
      for_overlapping_lanes(width / 2, [=, x = k.x.as<T>() + large](int64_t c) {
        const auto first = float(x[2 * c]), second = float(x[2 * c + 1]);
        const auto third = float(x[width + 2 * c]), fourth = float(x[width + 2 * c + 1]);
        const float upper = second > first ? second : first, lower = fourth > third ? fourth : third;
        const auto given = float(dy[c]);
        const float passed = (lower > upper ? lower : upper) <= least_passed ? 0 : given;
        const float above = lower > upper ? 0 : passed, below = lower > upper ? passed : 0;
        spread(c, second > first ? 0 : above, second > first ? above : 0, fourth > third ? 0 : below,
               fourth > third ? below : 0);
      });
    });
  });
}

void run(const kernels::Upsample& k) {
  const int64_t large = k.columns * k.scale * k.scale;
  const auto resize = [&](auto scale) {
    with_real_type(k.type, [&]<class T>(T) {
      for_rows(k.rows, large, [&](int64_t row) {
        if (k.backward)
          return sum_blocks(k.in.as<T>() + row * large, k.out.as<T>() + row * k.columns, k.columns, scale);
        enlarge_row(k.in.as<T>() + row * k.columns, k.out.as<T>() + row * large, k.columns, scale);
      });
    });
  };
  // Only a constant scale vectorises.
  k.scale == 2 ? resize(std::integral_constant<int64_t, 2>{}) : resize(k.scale);
}

}  // namespace tessera::cpu
