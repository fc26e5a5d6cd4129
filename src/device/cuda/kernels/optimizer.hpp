#pragma once

#include "../launch/map.hpp"
#include "tessera/kernels/optimizer.hpp"
#include "tessera/kernels/scalar.hpp"

namespace tessera::cuda {

struct OptimizerBody {
  kernels::OptimizerStep k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const auto load_if_present = [&](const Ref& ref) { return ref ? load<N>(ref.as<float>() + index) : Floats<N>{}; };
    const Floats<N> gradient = load<N>(k.gradient.as<float>() + index);
    const Floats<N> before = load<N>(k.weights.as<float>() + index);
    Floats<N> first = load_if_present(k.first_moment);
    Floats<N> second = load_if_present(k.second_moment);
    const scalar::OptimizerRule rule(k, *k.step.as<StepValues>(), *k.totals.as<StepTotals>());
    if (!rule.finite) {
      if (k.rounded) store(k.rounded.as<BFloat16>() + index, before);
      return;
    }

    const Floats<N> weights = generate<N>([&](int i) {
      if (k.adam) return rule.adamw(before[i], gradient[i], first[i], second[i]);
      return k.first_moment ? rule.sgd(before[i], gradient[i], first[i]) : rule.sgd(before[i], gradient[i]);
    });
    store(k.weights.as<float>() + index, weights);
    if (k.first_moment) store(k.first_moment.as<float>() + index, first);
    if (k.second_moment) store(k.second_moment.as<float>() + index, second);
    if (k.rounded) store(k.rounded.as<BFloat16>() + index, weights);
  }
};

template <class Launcher>
void run(const kernels::OptimizerStep& k, Launcher& launcher) {
  map<pack_size<float>>(launcher, OptimizerBody{k}, k.count,
                        aligned(k.gradient, k.weights, k.first_moment, k.second_moment, k.rounded));
}

}  // namespace tessera::cuda
