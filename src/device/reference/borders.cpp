#include "run.hpp"

namespace tessera::reference {

void run(const kernels::Borders& k) {
  using enum kernels::Borders::Move;
  const HostArray whole(k.whole, k.type);
  const auto move = [&](const Ref& ref, int64_t start, int64_t width, bool outside) {
    const HostArray piece(ref, k.type);
    for (int64_t i = 0; i < k.rows * width; ++i) {
      const int64_t place = i / width * k.columns + start + i % width;
      const double value = outside ? k.fill : k.move == take ? whole[place] : ref ? piece[i] : 0;
      k.move == take ? piece.set(i, value) : whole.set(place, k.move == add ? whole[place] + value : value);
    }
  };
  move(k.first, 0, k.before, k.lacks_first());
  if (k.middle || k.move == put) move(k.middle, k.before, k.between(), false);
  move(k.last, k.columns - k.after, k.after, k.lacks_last());
}

}  // namespace tessera::reference
