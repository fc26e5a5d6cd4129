#pragma once

#include "../launch/team.hpp"
#include "tessera/kernels/scalar.hpp"

namespace tessera::cuda {

template <class T>
struct MuonDirectionBody {
  kernels::MuonDirection k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Floats<N> gradient = load<N>(k.gradient.as<float>() + index);
    Floats<N> momentum = load<N>(k.momentum.as<float>() + index);
    const StepTotals& totals = *k.totals.as<StepTotals>();
    if (!scalar::is_finite(totals)) return store(k.direction.as<T>() + index, Floats<N>{});
    const float clip = scalar::clip_factor(k.clip_norm, totals.gradient_squares);
    store(k.direction.as<T>() + index,
          generate<N>([&](int i) { return scalar::muon_direction(k.beta, clip * gradient[i], momentum[i]); }));
    store(k.momentum.as<float>() + index, momentum);
  }
};

template <class Launcher>
void run(const kernels::MuonDirection& k, Launcher& launcher) {
  with_real_type(k.type, [&]<class T>(T) {
    map<pack_size<float>>(launcher, MuonDirectionBody<T>{k}, k.count, aligned(k.gradient, k.momentum, k.direction));
  });
}

// Its lines are rows. Each forms the trace for itself, which costs no more than the row does.
template <class T>
struct NewtonSchulzBody {
  kernels::NewtonSchulzFactor k;

  template <class Team>
  TESSERA_DEVICE void line(Team team, int64_t row) const {
    const auto diagonal = [&](int64_t i) { return element<T>(k.gram, i * k.side + i); };
    const scalar::NewtonSchulzRule rule(k, k.normalises ? team.sum(k.side, diagonal) : 0);
    team.each(k.side, [&](int64_t column) {
      const int64_t index = row * k.side + column;
      k.factor.as<T>()[index] = T(rule.at(column == row, element<T>(k.gram, index), k.square.as<float>()[index]));
    });
  }
};

template <class Launcher>
void run(const kernels::NewtonSchulzFactor& k, Launcher& launcher) {
  with_real_type(k.type, [&]<class T>(T) { map_lines(launcher, NewtonSchulzBody<T>{k}, k.side, k.side); });
}

template <class T>
struct MuonStepBody {
  kernels::MuonStep k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Floats<N> direction = load<N>(k.direction.as<T>() + index);
    Floats<N> weights = load<N>(k.weights.as<float>() + index);
    if (scalar::is_finite(*k.totals.as<StepTotals>())) {
      const float rate = k.step.as<StepValues>()->learning_rate, shrink = 1 - rate * k.weight_decay;
      weights = generate<N>([&](int i) { return weights[i] * shrink - rate * direction[i]; });
      store(k.weights.as<float>() + index, weights);
    }
    if (k.rounded) store(k.rounded.as<BFloat16>() + index, weights);
  }
};

template <class Launcher>
void run(const kernels::MuonStep& k, Launcher& launcher) {
  with_real_type(k.type, [&]<class T>(T) {
    map<pack_size<float>>(launcher, MuonStepBody<T>{k}, k.count, aligned(k.direction, k.weights, k.rounded));
  });
}

}  // namespace tessera::cuda
