#pragma once

#include "../launch/team.hpp"
#include "tessera/kernels/strided.hpp"

namespace tessera::cuda {

// As StridedLoops::at, with quicker divisions, and with constant indices that keep the loops in registers.
TESSERA_DEVICE kernels::StridedLoops::Offsets offsets_in(const kernels::StridedLoops& nest, int64_t turn) {
  kernels::StridedLoops::Offsets offsets;
  TESSERA_UNROLL
  for (int i = kernels::StridedLoops::most - 1; i >= 0; --i) {
    if (i >= nest.count) continue;
    const Place place = i > 0 ? place_of(turn, nest.loops[i].size) : Place{0, turn};
    offsets = {offsets.a + place.column * nest.loops[i].a, offsets.b + place.column * nest.loops[i].b};
    turn = place.row;
  }
  return offsets;
}

template <class T>
struct BroadcastBody {
  kernels::Broadcast k;
  kernels::StridedLoops::Loop inner = k.loops.last();

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const kernels::StridedLoops::Offsets start = offsets_in(k.loops, index);
    store(k.out.as<T>() + index, generate<N>([&](int i) {
            const float a = k.factor * element<T>(k.a, start.a + i * inner.a);
            if (!k.b) return a;
            const float b = element<T>(k.b, start.b + i * inner.b);
            return k.multiplies ? a * b : a + b;
          }));
  }
};

template <class Launcher>
void run(const kernels::Broadcast& k, Launcher& launcher) {
  const int64_t columns = k.loops.last().size;
  map_rows<BroadcastBody>(launcher, k, k.type, k.loops.turns() / columns, columns, aligned(k.out));
}

template <class T>
struct ReduceBody {
  kernels::Reduce k;
  int64_t terms = k.summed.turns();

  template <class Team>
  TESSERA_DEVICE void line(Team team, int64_t result) const {
    const kernels::StridedLoops::Offsets start = offsets_in(k.kept, result);
    const float sum = team.sum(terms, [&](int64_t turn) {
      const kernels::StridedLoops::Offsets more = offsets_in(k.summed, turn);
      return element<T>(k.a, start.a + more.a) * (k.b ? element<T>(k.b, start.b + more.b) : 1.0F);
    });
    if (team.member() == 0) k.out.as<T>()[result] = T(sum * k.factor);
  }
};

template <class Launcher>
void run(const kernels::Reduce& k, Launcher& launcher) {
  // One thread would be slow on a long sum, and would round too much.
  const bool interleaved = !k.sums_runs() && k.summed.turns() <= 256;
  with_real_type(k.type, [&]<class T>(T) {
    map_lines(launcher, ReduceBody<T>{k}, k.kept.turns(), k.summed.turns(), interleaved);
  });
}

}  // namespace tessera::cuda
