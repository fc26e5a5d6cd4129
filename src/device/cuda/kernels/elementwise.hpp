#pragma once

#include "../launch/team.hpp"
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

// Without `in`, it broadcasts the bias.
template <class T>
struct AddChannelsBody {
  kernels::AddChannels k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const float bias = element<T>(k.bias, place_of(place_of(index, k.shape.inner).row, k.shape.length).column);
    const Floats<N> in = k.in ? load<N>(k.in.as<T>() + index) : Floats<N>{};
    store(k.out.as<T>() + index, generate<N>([&](int i) { return in[i] + bias; }));
  }
};

// For inner = 1, where a pack runs along the channels.
template <class T>
struct AddRowBody {
  kernels::AddChannels k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Floats<N> bias = load<N>(k.bias.as<T>() + place_of(index, k.shape.length).column);
    store(k.out.as<T>() + index, load<N>(k.in.as<T>() + index) + bias);
  }
};

template <class Launcher>
void run(const kernels::AddChannels& k, Launcher& launcher) {
  const kernels::LineShape& s = k.shape;
  if (s.inner == 1 && k.in)
    return map_rows<AddRowBody>(launcher, k, s.type, s.outer, s.length, aligned(k.in, k.bias, k.out));
  map_rows<AddChannelsBody>(launcher, k, s.type, s.outer * s.length, s.inner, aligned(k.in, k.out));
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

template <class T>
struct ScaleBody {
  kernels::Scale k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Floats<N> x = load<N>(k.data.as<T>() + index);
    store(k.data.as<T>() + index, generate<N>([&](int i) { return x[i] * k.factor; }));
  }
};

template <class Launcher>
void run(const kernels::Scale& k, Launcher& launcher) {
  with_real_type(k.type, [&]<class T>(T) { map<pack_size<T>>(launcher, ScaleBody<T>{k}, k.count, aligned(k.data)); });
}

}  // namespace tessera::cuda
