#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "../parallel.hpp"
#include "run.hpp"
#include "tessera/kernels/scalar.hpp"

namespace tessera::cpu {
namespace {

constexpr int64_t bundle_width = 256;
using PerLine = std::array<float, bundle_width>;

// A line whose elements are consecutive. Vectors run along it.
struct OneLine {
  static constexpr int64_t width = 1, stride = 1;
  int64_t first_line, start, length;

  // Calls visit(element, line of the bundle).
  template <class Visit>
  void each(Visit visit) const {
    for_lanes({start, start + length}, [=](int64_t i) { visit(i, 0); });
  }
  template <class Term>
  void sum(Term term, PerLine& sums) const {
    sums[0] = static_cast<float>(long_sum(length, [=, first = start](int64_t c) { return term(first + c, 0); }));
  }
};

// Lines whose elements are interleaved. Vectors run across them.
struct Neighbours {
  int64_t first_line, start, length, width, stride;

  template <class Visit>
  void each(Visit visit) const {
    for (int64_t c = 0; c < length; ++c) {
      for_lanes(width, [=, first = start + c * stride](int64_t line) { visit(first + line, line); });
    }
  }
  template <class Term>
  void sum(Term term, PerLine& sums) const {
    sums.fill(0);
    each([=, &sums](int64_t i, int64_t line) { sums[line] += term(i, line); });
  }
};

template <class Body>
void for_bundles(const kernels::LineShape& shape, const Body& body) {
  const int64_t bundles = ceil_divide(shape.inner, bundle_width);
  with_real_type(shape.type, [&](auto zero) {
    for_rows(shape.outer * bundles, shape.length * shape.inner / bundles, [&](int64_t item) {
      if (shape.inner == 1) return body(zero, OneLine{item, item * shape.length, shape.length});
      const int64_t within = item % bundles * bundle_width, line = item / bundles * shape.inner + within;
      body(zero, Neighbours{line, shape.start_of(line), shape.length, std::min(bundle_width, shape.inner - within),
                            shape.inner});
    });
  });
}

// A line's softmax is exp(x - largest) / total.
struct Peaks {
  PerLine largest, total;
  std::array<int32_t, bundle_width> place;  // Of the first that is largest.

  template <class T, class Bundle>
  Peaks(const T* x, const Bundle& bundle) {
    std::fill_n(largest.begin(), bundle.width, -std::numeric_limits<float>::infinity());
    std::fill_n(place.begin(), bundle.width, 0);
    for (int64_t c = 0; c < bundle.length; ++c) {
      for_lanes(bundle.width, [=, this, row = x + bundle.start + c * bundle.stride](int64_t line) {
        const float value = float(row[line]), before = largest[line];
        const int32_t earlier = place[line];
        place[line] = value > before ? static_cast<int32_t>(c) : earlier;
        largest[line] = value > before ? value : before;
      });
    }
    bundle.sum([=, this](int64_t i, int64_t line) { return scalar::exp(float(x[i]) - largest[line]); }, total);
  }

  float probability(float x, int64_t line) const { return scalar::exp(x - largest[line]) / total[line]; }
};

template <class T, class Bundle>
void cross_entropy(const kernels::SoftmaxCrossEntropy& k, const Bundle& bundle) {
  const T* logits = k.logits.as<T>();
  T* dlogits = k.dlogits.as<T>();
  const int32_t* targets = k.targets.as<int32_t>() + bundle.first_line;
  const Peaks peaks(logits, bundle);
  const float weight = k.step ? k.step.as<StepValues>()->target_weight : 0;
  if (k.step) {
    bundle.each([=, &peaks](int64_t i, int64_t line) {
      const float gradient = peaks.probability(float(logits[i]), line) * weight;
      dlogits[i] = T(targets[line] == unscored ? 0 : gradient);
    });
  }
  for (int64_t line = 0; line < bundle.width; ++line) {
    float& loss = k.losses.as<float>()[bundle.first_line + line] = 0;
    k.hits.as<float>()[bundle.first_line + line] = peaks.place[line] == targets[line] ? 1.0F : 0.0F;
    if (targets[line] == unscored) continue;
    const int64_t chosen = bundle.start + targets[line] * bundle.stride + line;
    loss = peaks.largest[line] - float(logits[chosen]) + std::log(peaks.total[line]);
    if (k.step) dlogits[chosen] = T((peaks.probability(float(logits[chosen]), line) - 1) * weight);
  }
}

}  // namespace

void run(const kernels::Softmax& k) {
  for_bundles(k.shape, [&]<class T>(T, const auto& bundle) {
    const T* x = k.x.as<T>();
    const Peaks peaks(x, bundle);
    bundle.each(
        [=, &peaks, y = k.y.as<T>()](int64_t i, int64_t line) { y[i] = T(peaks.probability(float(x[i]), line)); });
  });
}

void run(const kernels::SoftmaxBackward& k) {
  for_bundles(k.shape, [&]<class T>(T, const auto& bundle) {
    const T* y = k.y.as<T>();
    const T* dy = k.dy.as<T>();
    PerLine means;
    bundle.sum([=](int64_t i, int64_t) { return float(y[i]) * float(dy[i]); }, means);
    bundle.each([=, &means, dx = k.dx.as<T>()](int64_t i, int64_t line) {
      dx[i] = T(float(y[i]) * (float(dy[i]) - means[line]));
    });
  });
}

void run(const kernels::SoftmaxCrossEntropy& k) {
  for_bundles(k.shape, [&]<class T>(T, const auto& bundle) { cross_entropy<T>(k, bundle); });
}

}  // namespace tessera::cpu
