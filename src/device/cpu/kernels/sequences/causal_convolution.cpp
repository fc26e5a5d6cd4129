#include <algorithm>

#include "../../matrix.hpp"
#include "../run.hpp"
#include "tessera/kernels/scalar.hpp"

namespace tessera::cpu {
namespace {

using kernels::CausalWindow;

// A thread takes all tokens of a band of channels, so it needs no other thread's sums.
struct Band {
  static constexpr int64_t widest = 256;
  using Rows = float[CausalWindow::most_taps][widest];

  CausalWindow window;
  int64_t first, width;
  alignas(64) Rows weights = {};  // By how far back they reach.

  Band(const CausalWindow& whole, Range channels, const float* stored)
      : window(whole), first(channels.begin), width(channels.size()) {
    for (int64_t back = 0; back < window.taps; ++back) {
      for (int64_t c = 0; c < width; ++c) weights[back][c] = stored[window.tap(first + c, back)];
    }
  }

  template <class T>
  T* row(const Ref& tensor, int64_t token) const {
    return tensor.as<T>() + token * window.channels + first;
  }

  template <class T>
  void convolve(const Ref& x, int64_t token, float* sums) const {
    for_lanes(width, [=, w = weights[0], in = row<T>(x, token)](int64_t c) { sums[c] = w[c] * float(in[c]); });
    for (int64_t back = 1; back < window.seen(token); ++back)
      for_lanes(width,
                [=, w = weights[back], in = row<T>(x, token - back)](int64_t c) { sums[c] += w[c] * float(in[c]); });
  }
};

// Calls body<T, function>(band).
template <class K, class Body>
void for_bands(const K& k, const Body& body) {
  const int64_t channels = k.window.channels;
  const int64_t width = std::min(round_up(ceil_divide(channels, team_size()), 16), Band::widest);
  with_real_type(k.type, [&]<class T>(T) {
    with_function(k.function, [&]<class C>(C) {
      for_rows(ceil_divide(channels, width), k.window.tokens() * width, [&](int64_t index) {
        const Range own{index * width, std::min((index + 1) * width, channels)};
        body.template operator()<T, C::value>(Band(k.window, own, k.weight.template as<float>()));
      });
    });
  });
}

}  // namespace

void run(const kernels::CausalConvolution& k) {
  for_bands(k, [&]<class T, kernels::ActivationFunction function>(const Band& band) {
    alignas(64) float sums[Band::widest];
    for (int64_t token = 0; token < k.window.tokens(); ++token) {
      band.convolve<T>(k.x, token, sums);
      for_lanes(band.width,
                [&sums, y = band.row<T>(k.y, token)](int64_t c) { y[c] = T(scalar::activate<function>(sums[c])); });
    }
  });
}

void run(const kernels::CausalConvolutionBackward& k) {
  const int64_t taps = k.window.taps, tokens = k.window.tokens();
  for_bands(k, [&]<class T, kernels::ActivationFunction function>(const Band& band) {
    alignas(64) float dsums[Band::widest];
    alignas(64) Band::Rows dweights = {}, open = {};  // The gradients of the last tokens are still open, in a ring.
    const auto close = [&](int64_t token) {
      if (token < 0 || !k.dx) return;
      convert(band.width, +open[token % taps], band.row<T>(k.dx, token));
      std::fill_n(open[token % taps], band.width, 0.0F);
    };
    for (int64_t token = 0; token < tokens; ++token) {
      band.convolve<T>(k.x, token, dsums);
      for_lanes(band.width, [&dsums, dy = band.row<T>(k.dy, token)](int64_t c) {
        dsums[c] = scalar::activate_backward_at<function>(dsums[c], float(dy[c]));
      });
      for (int64_t back = 0; back < k.window.seen(token); ++back) {
        float *dx = open[(token - back) % taps], *dw = dweights[back];
        for_lanes(band.width, [=, &dsums, w = band.weights[back], x = band.row<T>(k.x, token - back)](int64_t c) {
          dx[c] += dsums[c] * w[c];
          dw[c] += dsums[c] * float(x[c]);
        });
      }
      close(token + 1 - taps);
    }
    for (int64_t token = tokens + 1 - taps; token < tokens; ++token) close(token);
    for (int64_t back = 0; k.dweight && back < taps; ++back) {
      for (int64_t c = 0; c < band.width; ++c)
        k.dweight.as<float>()[k.window.tap(band.first + c, back)] += dweights[back][c];
    }
  });
}

}  // namespace tessera::cpu
