#include <vector>

#include "run.hpp"

namespace tessera::reference {
namespace {

using kernels::WindowShape;

// Calls visit(pixel of x, tap) for what the window of this pixel of y covers, but for padding.
template <class Visit>
void for_window(const WindowShape& s, int64_t out_pixel, const Visit& visit) {
  const int64_t top = out_pixel / s.columns.out() * s.rows.stride - s.rows.padding;
  const int64_t left = out_pixel % s.columns.out() * s.columns.stride - s.columns.padding;
  for (int64_t row = std::max<int64_t>(top, 0); row < std::min(top + s.rows.kernel, s.rows.size); ++row) {
    for (int64_t column = std::max<int64_t>(left, 0); column < std::min(left + s.columns.kernel, s.columns.size);
         ++column) {
      visit(row * s.columns.size + column, (row - top) * s.columns.kernel + column - left);
    }
  }
}

// Calls visit(element of x, of the weights, of y) for each term of one output channel of one sample.
template <class Visit>
void for_terms(const WindowShape& s, int64_t sample, int64_t out_channel, const Visit& visit) {
  const int64_t area = s.x().inner, out_area = s.y().inner, taps = s.taps();
  for (int64_t out_pixel = 0; out_pixel < out_area; ++out_pixel) {
    const int64_t y = (sample * s.out_channels + out_channel) * out_area + out_pixel;
    for_window(s, out_pixel, [&](int64_t pixel, int64_t tap) {
      for (int64_t c = 0; c < s.channels; ++c) {
        visit((sample * s.channels + c) * area + pixel, (out_channel * s.channels + c) * taps + tap, y);
      }
    });
  }
}

// The element of x that is the first largest in the window of an element of y.
int64_t largest_for(const WindowShape& s, const HostArray& x, int64_t element) {
  const int64_t plane = element / s.y().inner * s.x().inner;
  int64_t largest = -1;
  for_window(s, element % s.y().inner, [&](int64_t pixel, int64_t) {
    if (largest < 0 || x[plane + pixel] > x[largest]) largest = plane + pixel;
  });
  return largest;
}

void store(const HostArray& array, const std::vector<double>& values) {
  for (int64_t i = 0; i < std::ssize(values); ++i) array.set(i, values[i]);
}

}  // namespace

void run(const kernels::Convolution& k) {
  const WindowShape& s = k.shape;
  const HostArray x(k.x, s.type), weight(k.weight, s.type), bias(k.bias, s.type);
  std::vector<double> y(s.y().elements());
#pragma omp parallel for
  for (int64_t plane = 0; plane < s.samples * s.out_channels; ++plane) {
    for_terms(s, plane / s.out_channels, plane % s.out_channels,
              [&](int64_t i, int64_t w, int64_t o) { y[o] += x[i] * weight[w]; });
    for (int64_t o = plane * s.y().inner; o < (plane + 1) * s.y().inner; ++o) {
      if (k.bias) y[o] += bias[plane % s.out_channels];
      if (k.rectified && y[o] < 0) y[o] = 0;
    }
  }
  store({k.y, s.type}, y);
}

void run(const kernels::ConvolutionInputGradient& k) {
  const WindowShape& s = k.shape;
  const HostArray dy(k.dy, s.type), weight(k.weight, s.type);
  std::vector<double> dx(s.x().elements());
#pragma omp parallel for
  for (int64_t sample = 0; sample < s.samples; ++sample) {
    for (int64_t channel = 0; channel < s.out_channels; ++channel) {
      for_terms(s, sample, channel, [&](int64_t i, int64_t w, int64_t o) { dx[i] += dy[o] * weight[w]; });
    }
  }
  store({k.dx, s.type}, dx);
}

void run(const kernels::ConvolutionWeightGradient& k) {
  const WindowShape& s = k.shape;
  const HostArray x(k.x, s.type), dy(k.dy, s.type), dweight(k.dweight, DType::f32);
  std::vector<double> sums(s.weights());
  for (int64_t w = 0; w < s.weights(); ++w) sums[w] = dweight[w];
#pragma omp parallel for
  for (int64_t channel = 0; channel < s.out_channels; ++channel) {
    for (int64_t sample = 0; sample < s.samples; ++sample) {
      for_terms(s, sample, channel, [&](int64_t i, int64_t w, int64_t o) { sums[w] += dy[o] * x[i]; });
    }
  }
  store(dweight, sums);
  if (k.dbias) run(kernels::ChannelSum{s.y(), k.dy, k.dbias});
}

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
