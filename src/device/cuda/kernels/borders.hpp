#pragma once

#include "../launch/team.hpp"
#include "tessera/kernels/borders.hpp"

namespace tessera::cuda {

// A thread for each element that is written.
template <class T>
struct BordersBody {
  kernels::Borders k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    using Move = kernels::Borders::Move;
    const Place place = place_of(index, k.moved());
    const int64_t row = place.row, from_end = k.moved() - place.column;
    const bool in_first = place.column < k.before, in_last = from_end <= k.after;
    T& own = k.whole.as<T>()[row * k.columns + (in_first ? place.column : k.columns - from_end)];
    const int64_t first = row * k.before + place.column, last = (row + 1) * k.after - from_end;
    const int64_t middle = row * k.between() + place.column - k.before;
    if (k.move == Move::take) {
      if (in_first) {
        k.first.as<T>()[first] = k.lacks_first() ? T(k.fill) : own;
      } else if (in_last) {
        k.last.as<T>()[last] = k.lacks_last() ? T(k.fill) : own;
      } else {
        k.middle.as<T>()[middle] = own;
      }
      return;
    }
    T value = k.move == Move::add ? own : T(0.0F);
    if (in_first) value = T(float(value) + (k.lacks_first() ? k.fill : element<T>(k.first, first)));
    if (in_last) value = T(float(value) + (k.lacks_last() ? k.fill : element<T>(k.last, last)));
    own = !in_first && !in_last && k.middle ? k.middle.as<T>()[middle] : value;
  }
};

template <class Launcher>
void run(const kernels::Borders& k, Launcher& launcher) {
  with_real_type(k.type, [&]<class T>(T) { map_range<1>(launcher, BordersBody<T>{k}, {0, k.rows * k.moved()}); });
}

}  // namespace tessera::cuda
