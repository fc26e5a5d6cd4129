#pragma once

#include "../launch/sums.hpp"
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

template <class Launcher>
void run(const kernels::Activate& k, Launcher& launcher) {
  with_real_type(k.type, [&]<class T>(T) {
    with_function(k.function, [&]<class C>(C) {
      map<pack_size<T>>(launcher, ActivateBody<T, C::value>{k}, k.count, aligned(k.x, k.y));
    });
  });
}

// Both a body for `map` and a source for `sum_columns`.
template <class T, kernels::ActivationFunction function>
struct ActivateBackwardBody {
  kernels::ActivateBackward k;

  template <int N>
  struct Inputs {
    Pack<T, N> saved, dy;
  };

  template <int N>
  TESSERA_DEVICE Inputs<N> read(int64_t index) const {
    return {fetch<N>(k.saved.as<T>() + index), fetch<N>(k.dy.as<T>() + index)};
  }
  template <int N>
  TESSERA_DEVICE Floats<N> terms(const Inputs<N>& in, int64_t index) const {
    const Floats<N> saved = widen(in.saved);
    const Floats<N> dy = widen(in.dy);
    const Floats<N> dx = generate<N>([&](int i) { return scalar::activate_backward<function>(saved[i], dy[i]); });
    store(k.dx.as<T>() + index, dx);
    return dx;
  }
  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    terms<N>(read<N>(index), index);
  }
};

template <class Launcher>
void run(const kernels::ActivateBackward& k, Launcher& launcher) {
  const bool packs = aligned(k.saved, k.dy, k.dx);
  with_real_type(k.type, [&]<class T>(T) {
    with_function(k.function, [&]<class C>(C) {
      const ActivateBackwardBody<T, C::value> body{k};
      if (!k.dx_sums) return map<pack_size<T>>(launcher, body, k.count, packs);
      sum_columns<T>(launcher, body, packs, k.count / k.columns, k.columns, k.dx_sums, k.workspace);
    });
  });
}

template <class T>
struct LeakyReluBody {
  kernels::LeakyRelu k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Floats<N> x = load<N>(k.x.as<T>() + index), in = load<N>(k.in.as<T>() + index);
    store(k.out.as<T>() + index, generate<N>([&](int i) { return x[i] > 0 ? in[i] : k.slope * in[i]; }));
  }
};

template <class Launcher>
void run(const kernels::LeakyRelu& k, Launcher& launcher) {
  with_real_type(k.type, [&]<class T>(T) {
    map<pack_size<T>>(launcher, LeakyReluBody<T>{k}, k.count, aligned(k.x, k.in, k.out));
  });
}

// Where the gate of y's element `index` is in x.
TESSERA_DEVICE int64_t gate_index(int64_t index, int64_t width) { return index + place_of(index, width).row * width; }

template <class T, kernels::ActivationFunction function>
struct SwiGluBody {
  kernels::SwiGlu k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const T* x = k.x.as<T>() + gate_index(index, k.width);
    const Floats<N> gate = load<N>(x);
    const Floats<N> up = load<N>(x + k.width);
    store(k.y.as<T>() + index, generate<N>([&](int i) { return scalar::swiglu<function>(gate[i], up[i]); }));
  }
};

// As map_rows, for a body of one type and one function.
template <template <class, kernels::ActivationFunction> class Body, class K, class Launcher>
void map_activated_rows(Launcher& launcher, const K& k, int64_t rows, int64_t columns, bool operands_aligned) {
  with_real_type(k.type, [&]<class T>(T) {
    with_function(k.function, [&]<class C>(C) {
      map<pack_size<T>>(launcher, Body<T, C::value>{k}, rows * columns,
                        operands_aligned && columns % pack_size<T> == 0);
    });
  });
}

template <class Launcher>
void run(const kernels::SwiGlu& k, Launcher& launcher) {
  map_activated_rows<SwiGluBody>(launcher, k, k.rows, k.width, aligned(k.x, k.y));
}

template <class T, kernels::ActivationFunction function>
struct SwiGluBackwardBody {
  kernels::SwiGluBackward k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const int64_t first = gate_index(index, k.width);
    Floats<N> gate = load<N>(k.x.as<T>() + first);
    Floats<N> up = load<N>(k.x.as<T>() + first + k.width);
    const Floats<N> dy = load<N>(k.dy.as<T>() + index);
    TESSERA_UNROLL
    for (int i = 0; i < N; ++i) {
      const scalar::SwiGluGradient gradient = scalar::swiglu_gradient<function>(gate[i], up[i], dy[i]);
      gate[i] = gradient.gate;
      up[i] = gradient.up;
    }
    store(k.dx.as<T>() + first, gate);
    store(k.dx.as<T>() + first + k.width, up);
  }
};

template <class Launcher>
void run(const kernels::SwiGluBackward& k, Launcher& launcher) {
  map_activated_rows<SwiGluBackwardBody>(launcher, k, k.rows, k.width, aligned(k.x, k.dy, k.dx));
}

}  // namespace tessera::cuda
