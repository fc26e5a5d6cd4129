#include "../matrix.hpp"
#include "run.hpp"
#include "tessera/kernels/scalar.hpp"

namespace tessera::cpu {

void run(const kernels::MuonDirection& k) {
  const StepTotals& totals = *k.totals.as<StepTotals>();
  if (!scalar::is_finite(totals))
    return run_kernel(kernels::Zero{.bytes = k.count * size_of(k.type), .out = k.direction});
  const float clip = scalar::clip_factor(k.clip_norm, totals.gradient_squares), beta = k.beta;
  with_real_type(k.type, [&]<class T>(T) {
    for_elements(k.count, [=, gradient = k.gradient.as<float>(), momentum = k.momentum.as<float>(),
                           direction = k.direction.as<T>()](int64_t i) {
      direction[i] = T(scalar::muon_direction(beta, clip * gradient[i], momentum[i]));
    });
  });
}

void run(const kernels::NewtonSchulzFactor& k) {
  with_real_type(k.type, [&]<class T>(T) {
    const T* gram = k.gram.as<T>();
    const double trace = long_sum(k.side, [=, side = k.side](int64_t i) { return float(gram[i * side + i]); });
    const scalar::NewtonSchulzRule rule(k, static_cast<float>(trace));
    for_rows(k.side, k.side, [&](int64_t row) {
      const int64_t start = row * k.side;
      for_lanes(k.side, [=, square = k.square.as<float>() + start, factor = k.factor.as<T>() + start](int64_t c) {
        factor[c] = T(rule.at(c == row, float(gram[start + c]), square[c]));
      });
    });
  });
}

void run(const kernels::MuonStep& k) {
  const bool finite = scalar::is_finite(*k.totals.as<StepTotals>());
  const float rate = k.step.as<StepValues>()->learning_rate, shrink = 1 - rate * k.weight_decay;
  auto* weights = k.weights.as<float>();
  // A block's new weights are still in the cache when they are rounded.
  constexpr int64_t block = 2048;
  with_real_type(k.type, [&]<class T>(T) {
    for_rows(ceil_divide(k.count, block), block, [&](int64_t index) {
      const Range range{index * block, std::min(k.count, (index + 1) * block)};
      if (finite)
        for_lanes(range,
                  [=, x = k.direction.as<T>()](int64_t i) { weights[i] = weights[i] * shrink - rate * float(x[i]); });
      if (k.rounded) convert(range.size(), weights + range.begin, k.rounded.as<BFloat16>() + range.begin);
    });
  });
}

}  // namespace tessera::cpu
