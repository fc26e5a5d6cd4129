#pragma once

#include "../launch/map.hpp"
#include "tessera/kernels/embedding.hpp"

namespace tessera::cuda {

template <class T>
struct EmbedBody {
  kernels::Embed k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Place place = place_of(index, k.width);
    const int64_t row = k.ids.as<int32_t>()[place.row] - part_number(k.part) * k.rows;
    const bool here = row >= 0 && row < k.rows;
    store(k.out.as<float>() + index, here ? load<N>(k.table.as<T>() + row * k.width + place.column) : Floats<N>{});
  }
};

template <class Launcher>
void run(const kernels::Embed& k, Launcher& launcher) {
  constexpr int n = pack_size<float>;
  with_real_type(k.table_type, [&]<class T>(T) {
    map<n>(launcher, EmbedBody<T>{k}, k.tokens * k.width, k.width % n == 0 && aligned(k.table, k.out));
  });
}

// Its rows are the tokens in sorted order. The first of a run of equal ids adds up the whole run.
struct EmbedBackwardBody {
  static constexpr int loads_in_flight = 8;
  kernels::EmbedBackward k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Place place = place_of(index, k.width);
    const int32_t id = id_at(place.row);
    const int64_t row = id - part_number(k.part) * k.rows;
    if (row < 0 || row >= k.rows || id == k.padding_id || (place.row > 0 && id_at(place.row - 1) == id)) return;

    const auto gradient = [&](int64_t rank) {
      return load<N>(k.dout.as<float>() + k.order.as<int32_t>()[rank] * k.width + place.column);
    };
    const int64_t end = end_of_run(place.row, id);
    Floats<N> sum{};
    int64_t rank = place.row;
    // A frequent token has a run of thousands, which would otherwise wait for memory at each one.
    for (; rank + loads_in_flight <= end; rank += loads_in_flight) {
      TESSERA_UNROLL
      for (int i = 0; i < loads_in_flight; ++i) sum = sum + gradient(rank + i);
    }
    for (; rank < end; ++rank) sum = sum + gradient(rank);
    float* to = k.dtable.as<float>() + row * k.width + place.column;
    store(to, load<N>(to) + sum);
  }

  TESSERA_DEVICE int32_t id_at(int64_t rank) const { return k.ids.as<int32_t>()[k.order.as<int32_t>()[rank]]; }

  // By steps that double and then halve, since most runs are short.
  TESSERA_DEVICE int64_t end_of_run(int64_t inside, int32_t id) const {
    const auto in_run = [&](int64_t rank) { return rank < k.tokens && id_at(rank) == id; };
    int64_t step = 1;
    for (; in_run(inside + step); step *= 2) inside += step;
    for (step /= 2; step > 0; step /= 2) {
      if (in_run(inside + step)) inside += step;
    }
    return inside + 1;
  }
};

template <class Launcher>
void run(const kernels::EmbedBackward& k, Launcher& launcher) {
  constexpr int n = pack_size<float>;
  map<n>(launcher, EmbedBackwardBody{k}, k.tokens * k.width, k.width % n == 0 && aligned(k.dout, k.dtable));
}

}  // namespace tessera::cuda
