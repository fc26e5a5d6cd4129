#include "windows.hpp"

namespace tessera::reference {
namespace {

using kernels::WindowShape;

// Calls visit(element of x, of the weights, of y) for each term of one output channel of one sample.
template <class Visit>
void for_terms(const WindowShape& s, int64_t sample, int64_t out_channel, const Visit& visit) {
  const int64_t area = s.x().inner, out_area = s.y().inner, taps = s.taps(), channels = s.group_channels();
  const int64_t first_plane = sample * s.channels + out_channel / s.group_out_channels() * channels;
  for (int64_t out_pixel = 0; out_pixel < out_area; ++out_pixel) {
    const int64_t y = (sample * s.out_channels + out_channel) * out_area + out_pixel;
    for_window(s, out_pixel, [&](int64_t pixel, int64_t tap) {
      for (int64_t c = 0; c < channels; ++c)
        visit((first_plane + c) * area + pixel, (out_channel * channels + c) * taps + tap, y);
    });
  }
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
  if (k.dbias) run_reference(kernels::ChannelSum{.shape = s.y(), .in = k.dy, .sums = k.dbias});
}

}  // namespace tessera::reference
