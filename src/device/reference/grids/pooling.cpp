#include "windows.hpp"

namespace tessera::reference {
namespace {

using kernels::WindowShape;

// The element of x that is the first largest in the window of an element of y.
int64_t largest_for(const WindowShape& s, const HostArray& x, int64_t element) {
  const int64_t plane = element / s.y().inner * s.x().inner;
  int64_t largest = -1;
  for_window(s, element % s.y().inner, [&](int64_t pixel, int64_t) {
    if (largest < 0 || x[plane + pixel] > x[largest]) largest = plane + pixel;
  });
  return largest;
}

}  // namespace

void run(const kernels::Pooling& k) {
  const WindowShape& s = k.shape;
  const HostArray x(k.x, s.type), y(k.y, s.type);
#pragma omp parallel for
  for (int64_t o = 0; o < s.y().elements(); ++o) {
    double sum = 0;
    for_window(s, o % s.y().inner, [&](int64_t pixel, int64_t) { sum += x[o / s.y().inner * s.x().inner + pixel]; });
    y.set(o, k.maximum ? x[largest_for(s, x, o)] : sum / static_cast<double>(s.taps()));
  }
}

void run(const kernels::PoolingBackward& k) {
  const WindowShape& s = k.shape;
  const HostArray x(k.x, s.type), dy(k.dy, s.type);
  std::vector<double> dx(s.x().elements());
  for (int64_t o = 0; o < s.y().elements(); ++o) {
    if (k.maximum) {
      const int64_t largest = largest_for(s, x, o);
      if (!k.rectified || x[largest] > 0) dx[largest] += dy[o];
    } else {
      for_window(s, o % s.y().inner, [&](int64_t pixel, int64_t) {
        dx[o / s.y().inner * s.x().inner + pixel] += dy[o] / static_cast<double>(s.taps());
      });
    }
  }
  store({k.dx, s.type}, dx);
}

void run(const kernels::Upsample& k) {
  const HostArray in(k.in, k.type), out(k.out, k.type);
  const int64_t wide = k.columns * k.scale;
  std::vector<double> sums(k.backward ? k.rows * k.columns : 0);
  for (int64_t large = 0; large < k.rows * k.scale * wide; ++large) {
    const int64_t small = large / wide / k.scale * k.columns + large % wide / k.scale;
    if (k.backward) {
      sums[small] += in[large];
    } else {
      out.set(large, in[small]);
    }
  }
  store(out, sums);
}

}  // namespace tessera::reference
