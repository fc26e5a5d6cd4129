#include <algorithm>
#include <cmath>

#include "run.hpp"

namespace tessera::reference {

void run(const kernels::MuonDirection& k) {
  const StepTotals& totals = *k.totals.as<StepTotals>();
  const HostArray gradient(k.gradient, DType::f32), momentum(k.momentum, DType::f32), direction(k.direction, k.type);
  const double clip = clipping(k.clip_norm, totals), beta = k.beta;
  for (int64_t i = 0; i < k.count; ++i) {
    const double fresh = (1 - beta) * clip * gradient[i], mean = beta * momentum[i] + fresh;
    if (allows_update(totals)) momentum.set(i, mean);
    direction.set(i, allows_update(totals) ? beta * mean + fresh : 0);
  }
}

void run(const kernels::NewtonSchulzFactor& k) {
  using K = kernels::NewtonSchulzFactor;
  const HostArray gram(k.gram, k.type), square(k.square, DType::f32), factor(k.factor, k.type);
  double trace = 0;
  for (int64_t i = 0; i < k.side; ++i) trace += gram[i * k.side + i];
  const double norm = k.normalises ? std::max<double>(std::sqrt(trace), K::least_norm) : 1;
  for (int64_t i = 0; i < k.side * k.side; ++i) {
    const double identity = i / k.side == i % k.side ? 1 : 0;
    const double sum = K::a * identity + K::b * gram[i] / std::pow(norm, 2) + K::c * square[i] / std::pow(norm, 4);
    factor.set(i, k.scale * sum / norm);
  }
}

void run(const kernels::MuonStep& k) {
  const HostArray direction(k.direction, k.type), weights(k.weights, DType::f32), rounded(k.rounded, DType::bf16);
  const double rate = k.step.as<StepValues>()->learning_rate;
  for (int64_t i = 0; i < k.count; ++i) {
    if (allows_update(*k.totals.as<StepTotals>()))
      weights.set(i, weights[i] - rate * (k.weight_decay * weights[i] + direction[i]));
    if (k.rounded) rounded.set(i, weights[i]);
  }
}

}  // namespace tessera::reference
