#pragma once

#include "../launch/team.hpp"
#include "tessera/kernels/softmax.hpp"

namespace tessera::cuda {

template <class T>
struct Line {
  T* first;
  int64_t stride;

  TESSERA_DEVICE Line(const Ref& tensor, const kernels::LineShape& shape, int64_t number)
      : first(tensor.as<T>() + shape.start_of(number)), stride(shape.inner) {}
  TESSERA_DEVICE float operator[](int64_t c) const { return static_cast<float>(first[c * stride]); }
  TESSERA_DEVICE void set(int64_t c, float value) const { first[c * stride] = T(value); }
};

template <class Team, class T>
TESSERA_DEVICE Normaliser normaliser_of(Team team, const Line<T>& x, int64_t length) {
  const float largest = team.fold(
      length, -FLT_MAX, [&](int64_t c) { return x[c]; }, [](float a, float b) { return fmaxf(a, b); });
  return {largest, team.sum(length, [&](int64_t c) { return scalar::exp(x[c] - largest); })};
}

template <template <class> class Body, class K, class Launcher>
void map_shape(Launcher& launcher, const K& k) {
  with_real_type(k.shape.type, [&]<class T>(T) {
    map_lines(launcher, Body<T>{k}, k.shape.lines(), k.shape.length, k.shape.inner > 1);
  });
}

template <class T>
struct SoftmaxBody {
  kernels::Softmax k;

  template <class Team>
  TESSERA_DEVICE void line(Team team, int64_t number) const {
    const Line<T> x(k.x, k.shape, number), y(k.y, k.shape, number);
    const Normaliser normaliser = normaliser_of(team, x, k.shape.length);
    team.each(k.shape.length, [&](int64_t c) { y.set(c, scalar::exp(x[c] - normaliser.largest) / normaliser.sum); });
  }
};

template <class Launcher>
void run(const kernels::Softmax& k, Launcher& launcher) {
  map_shape<SoftmaxBody>(launcher, k);
}

template <class T>
struct SoftmaxBackwardBody {
  kernels::SoftmaxBackward k;

  template <class Team>
  TESSERA_DEVICE void line(Team team, int64_t number) const {
    const Line<T> y(k.y, k.shape, number), dy(k.dy, k.shape, number), dx(k.dx, k.shape, number);
    const float mean = team.sum(k.shape.length, [&](int64_t c) { return y[c] * dy[c]; });
    team.each(k.shape.length, [&](int64_t c) { dx.set(c, y[c] * (dy[c] - mean)); });
  }
};

template <class Launcher>
void run(const kernels::SoftmaxBackward& k, Launcher& launcher) {
  map_shape<SoftmaxBackwardBody>(launcher, k);
}

template <class T>
struct SoftmaxCrossEntropyBody {
  kernels::SoftmaxCrossEntropy k;

  template <class Team>
  TESSERA_DEVICE void line(Team team, int64_t number) const {
    const Line<T> logits(k.logits, k.shape, number);
    const int32_t target = k.targets.as<int32_t>()[number];
    const bool scored = target != unscored;
    const Normaliser normaliser = normaliser_of(team, logits, k.shape.length);
    const float chosen = scored ? logits[target] : 0;
    const float rivals = team.sum(target, [&](int64_t c) { return logits[c] == normaliser.largest ? 1.0F : 0.0F; });
    team.write(k.losses.as<float>() + number, scored ? normaliser.largest - chosen + logf(normaliser.sum) : 0);
    team.write(k.hits.as<float>() + number, scored && chosen == normaliser.largest && rivals == 0 ? 1 : 0);
    if (!k.step) return;
    const Line<T> dlogits(k.dlogits, k.shape, number);
    const float weight = k.step.as<StepValues>()->target_weight;
    team.each(k.shape.length, [&](int64_t c) {
      const float probability = scalar::exp(logits[c] - normaliser.largest) / normaliser.sum;
      dlogits.set(c, scored ? (probability - (c == target ? 1.0F : 0.0F)) * weight : 0);
    });
  }
};

template <class Launcher>
void run(const kernels::SoftmaxCrossEntropy& k, Launcher& launcher) {
  map_shape<SoftmaxCrossEntropyBody>(launcher, k);
}

}  // namespace tessera::cuda
