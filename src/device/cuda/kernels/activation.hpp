#pragma once

#include "../launch/map.hpp"
#include "tessera/kernels/scalar.hpp"

namespace tessera::cuda {

template <class T, kernels::ActivationFunction function>
struct ActivateBody {
  kernels::Activate k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Floats<N> x = load<N>(k.x.as<T>() + index);
    store(k.y.as<T>() + index, generate<N>([&](int i) { return scalar::activate<function>(x[i]); }));
  }
};

template <class T, kernels::ActivationFunction function>
struct ActivateBackwardBody {
  kernels::ActivateBackward k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Floats<N> saved = load<N>(k.saved.as<T>() + index);
    const Floats<N> dy = load<N>(k.dy.as<T>() + index);
    store(k.dx.as<T>() + index,
          generate<N>([&](int i) { return scalar::activate_backward<function>(saved[i], dy[i]); }));
  }
};

template <template <class, kernels::ActivationFunction> class Body, class K, class Launcher>
void map_function(Launcher& launcher, const K& k, bool operands_aligned) {
  with_real_type(k.type, [&]<class T>(T) {
    with_function(k.function,
                  [&]<class C>(C) { map<pack_size<T>>(launcher, Body<T, C::value>{k}, k.count, operands_aligned); });
  });
}

template <class Launcher>
void run(const kernels::Activate& k, Launcher& launcher) {
  map_function<ActivateBody>(launcher, k, aligned(k.x, k.y));
}

template <class Launcher>
void run(const kernels::ActivateBackward& k, Launcher& launcher) {
  map_function<ActivateBackwardBody>(launcher, k, aligned(k.saved, k.dy, k.dx));
}

}  // namespace tessera::cuda
