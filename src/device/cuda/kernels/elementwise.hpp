#pragma once

#include "../launch/map.hpp"
#include "../launch/sums.hpp"
#include "tessera/kernels/attention.hpp"
#include "tessera/kernels/elementwise.hpp"
#include "tessera/kernels/scalar.hpp"

namespace tessera::cuda {

template <class Launcher>
void run(const kernels::Zero& k, Launcher& launcher) {
  launcher.zero(k.out.address, k.bytes);
}

template <class In, class Out>
struct ConvertBody {
  kernels::Convert k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    store(k.out.as<Out>() + index, load<N>(k.in.as<In>() + index));
  }
};

template <class Launcher>
void run(const kernels::Convert& k, Launcher& launcher) {
  with_real_type(k.in_type, [&]<class In>(In) {
    with_real_type(k.out_type, [&]<class Out>(Out) {
      map<pack_size<In, Out>>(launcher, ConvertBody<In, Out>{k}, k.count, aligned(k.in, k.out));
    });
  });
}

template <class T, class B>
struct AddBody {
  kernels::Add k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    store(k.out.as<T>() + index, load<N>(k.a.as<T>() + index) + load<N>(k.b.as<B>() + index));
  }
};

template <class Launcher>
void run(const kernels::Add& k, Launcher& launcher) {
  with_real_type(k.type, [&]<class T>(T) {
    with_real_type(k.b_type, [&]<class B>(B) {
      map<pack_size<T, B>>(launcher, AddBody<T, B>{k}, k.count, aligned(k.a, k.b, k.out));
    });
  });
}

// For a body of one type, whose packs must not straddle the end of a row.
template <template <class> class Body, class K, class Launcher>
void map_rows(Launcher& launcher, const K& k, DType type, int64_t rows, int64_t columns, bool operands_aligned) {
  with_real_type(type, [&]<class T>(T) {
    map<pack_size<T>>(launcher, Body<T>{k}, rows * columns, operands_aligned && columns % pack_size<T> == 0);
  });
}

template <class T>
struct AddRowBody {
  kernels::AddRow k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Floats<N> row = load<N>(k.row.as<T>() + place_of(index, k.columns).column);
    store(k.out.as<T>() + index, load<N>(k.in.as<T>() + index) + row);
  }
};

template <class Launcher>
void run(const kernels::AddRow& k, Launcher& launcher) {
  map_rows<AddRowBody>(launcher, k, k.type, k.rows, k.columns, aligned(k.in, k.row, k.out));
}

template <class T>
struct GeluBody {
  kernels::Gelu k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Floats<N> x = load<N>(k.x.as<T>() + index);
    store(k.y.as<T>() + index, generate<N>([&](int i) { return scalar::gelu(x[i]); }));
  }
};

template <class Launcher>
void run(const kernels::Gelu& k, Launcher& launcher) {
  with_real_type(k.type, [&]<class T>(T) { map<pack_size<T>>(launcher, GeluBody<T>{k}, k.count, aligned(k.x, k.y)); });
}

// Both a body for `map` and a source for `sum_columns`.
template <class T>
struct GeluBackwardBody {
  kernels::GeluBackward k;

  template <int N>
  struct Inputs {
    Pack<T, N> x, dy;
  };

  template <int N>
  TESSERA_DEVICE Inputs<N> read(int64_t index) const {
    return {fetch<N>(k.x.as<T>() + index), fetch<N>(k.dy.as<T>() + index)};
  }
  template <int N>
  TESSERA_DEVICE Floats<N> terms(const Inputs<N>& in, int64_t index) const {
    const Floats<N> x = widen(in.x);
    const Floats<N> dy = widen(in.dy);
    const Floats<N> dx = generate<N>([&](int i) { return dy[i] * scalar::gelu_derivative(x[i]); });
    store(k.dx.as<T>() + index, dx);
    return dx;
  }
  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    terms<N>(read<N>(index), index);
  }
};

template <class Launcher>
void run(const kernels::GeluBackward& k, Launcher& launcher) {
  with_real_type(k.type, [&]<class T>(T) {
    const GeluBackwardBody<T> body{k};
    const bool packs = aligned(k.x, k.dy, k.dx);
    if (!k.dx_sums) return map<pack_size<T>>(launcher, body, k.count, packs);
    sum_columns<T>(launcher, body, packs, k.count / k.columns, k.columns, k.dx_sums, k.workspace);
  });
}

// Where the gate of y's element `index` is in x.
TESSERA_DEVICE int64_t gate_index(int64_t index, int64_t width) { return index + place_of(index, width).row * width; }

template <class T>
struct SwiGluBody {
  kernels::SwiGlu k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const T* x = k.x.as<T>() + gate_index(index, k.width);
    const Floats<N> gate = load<N>(x);
    const Floats<N> up = load<N>(x + k.width);
    store(k.y.as<T>() + index, generate<N>([&](int i) { return scalar::swiglu(gate[i], up[i]); }));
  }
};

template <class Launcher>
void run(const kernels::SwiGlu& k, Launcher& launcher) {
  map_rows<SwiGluBody>(launcher, k, k.type, k.rows, k.width, aligned(k.x, k.y));
}

template <class T>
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
      const scalar::SwiGluGradient gradient = scalar::swiglu_gradient(gate[i], up[i], dy[i]);
      gate[i] = gradient.gate;
      up[i] = gradient.up;
    }
    store(k.dx.as<T>() + first, gate);
    store(k.dx.as<T>() + first + k.width, up);
  }
};

template <class Launcher>
void run(const kernels::SwiGluBackward& k, Launcher& launcher) {
  map_rows<SwiGluBackwardBody>(launcher, k, k.type, k.rows, k.width, aligned(k.x, k.dy, k.dx));
}

template <class T>
struct DropoutBody {
  kernels::Dropout k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Place place = place_of(index, k.columns);
    const Place sample = k.rows == 1 ? Place{place.row, 0} : place_of(place.row, k.rows);
    const int64_t element = scalar::dropout_row_start(k, sample.column) + place.column;
    const scalar::DropoutRule rule(k.rate);
    Floats<N> values = load<N>(k.in.as<T>() + index);
    TESSERA_UNROLL
    for (int first = 0; first < N; first += 4) {
      const RandomWords words = scalar::dropout_words(*k.key.as<uint64_t>(), k.step.as<StepValues>()->step,
                                                      k.positions.as<int32_t>()[sample.row], (element + first) / 4);
      if constexpr (N == 1) {
        values[0] = rule.apply(values[0], pick(words, element % 4));
      } else {
        for (int i = 0; i < 4; ++i) values[first + i] = rule.apply(values[first + i], words.word[i]);
      }
    }
    store(k.out.as<T>() + index, values);
  }

  // An index that is not a constant would move the words from registers to memory.
  TESSERA_DEVICE static uint32_t pick(const RandomWords& words, int64_t which) {
    const uint32_t even = which < 2 ? words.word[0] : words.word[2];
    const uint32_t odd = which < 2 ? words.word[1] : words.word[3];
    return which % 2 == 0 ? even : odd;
  }
};

template <class Launcher>
void run(const kernels::Dropout& kernel, Launcher& launcher) {
  const kernels::Dropout k = kernel.with_longest_rows();
  const bool rows_start_quads = k.whole_columns % 4 == 0;
  map_rows<DropoutBody>(launcher, k, k.type, k.samples * k.rows, k.columns, rows_start_quads && aligned(k.in, k.out));
}

// Its elements are pairs, and its rows the heads of all tokens.
template <class T>
struct RopeBody {
  kernels::Rope k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const int64_t half = k.shape.head_width / 2;
    const Place pair = place_of(index, half);
    const Place head = place_of(pair.row, k.shape.heads + 2 * k.shape.kv_heads);
    const bool turns = head.column < k.shape.heads + k.shape.kv_heads;
    if (!turns && k.in.address == k.out.address) return;

    const int64_t first = index + pair.row * half;
    Floats<N> low = load<N>(k.in.as<T>() + first);
    Floats<N> high = load<N>(k.in.as<T>() + first + half);
    if (turns) {
      const int64_t position = place_of(head.row, k.shape.sequence).column;
      turn(low, high, k.table.as<float>() + position * k.shape.head_width + pair.column);
    }
    store(k.out.as<T>() + first, low);
    store(k.out.as<T>() + first + half, high);
  }

  template <int N>
  TESSERA_DEVICE void turn(Floats<N>& low, Floats<N>& high, const float* cosines) const {
    constexpr int step = N < pack_size<float> ? N : pack_size<float>;
    TESSERA_UNROLL
    for (int first = 0; first < N; first += step) {
      const Floats<step> cosine = load<step>(cosines + first);
      const Floats<step> sines = load<step>(cosines + first + k.shape.head_width / 2);
      for (int i = 0; i < step; ++i) {
        const float sine = k.inverse ? -sines[i] : sines[i];
        const float before = low[first + i];
        low[first + i] = before * cosine[i] - high[first + i] * sine;
        high[first + i] = high[first + i] * cosine[i] + before * sine;
      }
    }
  }
};

template <class Launcher>
void run(const kernels::Rope& k, Launcher& launcher) {
  const int64_t heads = k.shape.tokens() * (k.shape.heads + 2 * k.shape.kv_heads);
  map_rows<RopeBody>(launcher, k, k.shape.type, heads, k.shape.head_width / 2, aligned(k.table, k.in, k.out));
}

}  // namespace tessera::cuda
