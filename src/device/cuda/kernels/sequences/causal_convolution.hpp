#pragma once

#include "../activation.hpp"
#include "tessera/kernels/sequences/causal_convolution.hpp"

namespace tessera::cuda {

// The convolution at N neighbouring channels of a token.
template <class T, int N, class K>
TESSERA_DEVICE Floats<N> convolve_causally(const K& k, int64_t index) {
  const Place place = place_of(index, k.window.channels);
  Floats<N> sums{};
  for (int64_t back = 0, seen = k.window.seen(place.row); back < seen; ++back) {
    const Floats<N> x = load<N>(k.x.template as<T>() + index - back * k.window.channels);
    for (int i = 0; i < N; ++i) sums[i] += k.weight.template as<float>()[k.window.tap(place.column + i, back)] * x[i];
  }
  return sums;
}

template <class T, kernels::ActivationFunction function>
struct CausalConvolutionBody {
  kernels::CausalConvolution k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Floats<N> sums = convolve_causally<T, N>(k, index);
    store(k.y.as<T>() + index, generate<N>([&](int i) { return scalar::activate<function>(sums[i]); }));
  }
};

template <class Launcher>
void run(const kernels::CausalConvolution& k, Launcher& launcher) {
  map_activated_rows<CausalConvolutionBody>(launcher, k, k.window.tokens(), k.window.channels, aligned(k.x, k.y));
}

// Leaves the gradient of the convolution's sums at the start of the workspace, in fp32.
template <class T, kernels::ActivationFunction function>
struct CausalSumGradientBody {
  kernels::CausalConvolutionBackward k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Floats<N> sums = convolve_causally<T, N>(k, index), dy = load<N>(k.dy.as<T>() + index);
    float* dsums = k.workspace.memory.as<float>() + index;
    for (int i = 0; i < N; ++i) dsums[i] = scalar::activate_backward_at<function>(sums[i], dy[i]);
  }
};

template <class T>
struct CausalInputGradientBody {
  kernels::CausalConvolutionBackward k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const kernels::CausalWindow& window = k.window;
    const Place place = place_of(index, window.channels);
    Floats<N> dx{};
    for (int64_t ahead = 0; ahead < window.taps && place.row + ahead < window.tokens(); ++ahead) {
      if (ahead >= window.seen(place.row + ahead)) continue;
      const float* dsums = k.workspace.memory.as<float>() + index + ahead * window.channels;
      for (int i = 0; i < N; ++i) dx[i] += k.weight.as<float>()[window.tap(place.column + i, ahead)] * dsums[i];
    }
    store(k.dx.as<T>() + index, dx);
  }
};

// A source for `sum_columns`, whose rows are the tokens and whose columns are the weights.
template <class T>
struct CausalWeightTerms {
  kernels::CausalConvolutionBackward k;

  template <int N>
  TESSERA_DEVICE Floats<N> read(int64_t index) const {
    return generate<N>([&](int i) {
      const Place element = place_of(index + i, k.window.taps);
      const int64_t back = k.window.taps - 1 - element.column;
      if (back >= k.window.seen(place_of(element.row, k.window.channels).row)) return 0.0F;
      return k.workspace.memory.as<float>()[element.row] *
             static_cast<float>(k.x.as<T>()[element.row - back * k.window.channels]);
    });
  }
  template <int N>
  TESSERA_DEVICE Floats<N> terms(const Floats<N>& read, int64_t /*index*/) const {
    return read;
  }
};

template <class Launcher>
void run(const kernels::CausalConvolutionBackward& k, Launcher& launcher) {
  const kernels::CausalWindow& window = k.window;
  map_activated_rows<CausalSumGradientBody>(launcher, k, window.tokens(), window.channels, aligned(k.x, k.dy));
  if (k.dx) map_rows<CausalInputGradientBody>(launcher, k, k.type, window.tokens(), window.channels, aligned(k.dx));
  if (!k.dweight) return;
  const Workspace rest{Ref::at(k.workspace.memory.as<float>() + window.elements()),
                       k.workspace.bytes - window.elements() * size_of(DType::f32)};
  with_real_type(k.type, [&]<class T>(T) {
    sum_columns<T>(launcher, CausalWeightTerms<T>{k}, false, window.tokens(), window.channels * window.taps, k.dweight,
                   rest);
  });
}

}  // namespace tessera::cuda
