#include <algorithm>

#include "../matrix.hpp"
#include "run.hpp"
#include "tessera/kernels/scalar.hpp"

namespace tessera::cpu {

void run(const kernels::OptimizerStep& k) {
  const scalar::OptimizerRule rule(k, *k.step.as<StepValues>(), *k.totals.as<StepTotals>());
  if (!rule.finite) {
    if (k.rounded)
      run_kernel(kernels::Convert{
          .count = k.count, .in_type = DType::f32, .out_type = DType::bf16, .in = k.weights, .out = k.rounded});
    return;
  }
  const float* gradient = k.gradient.as<float>();
  auto* weights = k.weights.as<float>();
  auto* first = k.first_moment.as<float>();
  auto* second = k.second_moment.as<float>();
  // A block's new weights are still in the cache when they are rounded.
  constexpr int64_t block = 2048;
  for_rows(ceil_divide(k.count, block), block, [&](int64_t index) {
    const Range range{index * block, std::min(k.count, (index + 1) * block)};
    if (k.adam) {
      for_lanes(range, [=](int64_t i) { weights[i] = rule.adamw(weights[i], gradient[i], first[i], second[i]); });
    } else if (k.first_moment) {
      for_lanes(range, [=](int64_t i) { weights[i] = rule.sgd(weights[i], gradient[i], first[i]); });
    } else {
      for_lanes(range, [=](int64_t i) { weights[i] = rule.sgd(weights[i], gradient[i]); });
    }
    if (k.rounded) convert(range.size(), weights + range.begin, k.rounded.as<BFloat16>() + range.begin);
  });
}

}  // namespace tessera::cpu
