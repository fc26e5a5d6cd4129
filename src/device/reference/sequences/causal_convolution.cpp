#include <vector>

#include "../run.hpp"

namespace tessera::reference {
namespace {

template <class K>
double convolved(const K& k, int64_t token, int64_t channel) {
  const HostArray x(k.x, k.type), weight(k.weight, DType::f32);
  double sum = 0;
  for (int64_t back = 0; back < k.window.seen(token); ++back)
    sum += weight[k.window.tap(channel, back)] * x[(token - back) * k.window.channels + channel];
  return sum;
}

}  // namespace

void run(const kernels::CausalConvolution& k) {
  const HostArray y(k.y, k.type);
#pragma omp parallel for
  for (int64_t i = 0; i < k.window.elements(); ++i)
    y.set(i, activated(k.function, convolved(k, i / k.window.channels, i % k.window.channels)));
}

void run(const kernels::CausalConvolutionBackward& k) {
  const kernels::CausalWindow& window = k.window;
  const HostArray x(k.x, k.type), dy(k.dy, k.type), dx(k.dx, k.type);
  const HostArray weight(k.weight, DType::f32), dweight(k.dweight, DType::f32);
#pragma omp parallel for
  for (int64_t channel = 0; channel < window.channels; ++channel) {
    std::vector<double> of_tokens(window.tokens()), of_taps(window.taps);
    for (int64_t token = 0; token < window.tokens(); ++token) {
      const double dsum = dy[token * window.channels + channel] * slope_at(k.function, convolved(k, token, channel));
      for (int64_t back = 0; back < window.seen(token); ++back) {
        of_tokens[token - back] += dsum * weight[window.tap(channel, back)];
        of_taps[back] += dsum * x[(token - back) * window.channels + channel];
      }
    }
    for (int64_t token = 0; k.dx && token < window.tokens(); ++token)
      dx.set(token * window.channels + channel, of_tokens[token]);
    for (int64_t back = 0; k.dweight && back < window.taps; ++back)
      dweight.set(window.tap(channel, back), dweight[window.tap(channel, back)] + of_taps[back]);
  }
}

}  // namespace tessera::reference
