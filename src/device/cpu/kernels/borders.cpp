#include <algorithm>

#include "../parallel.hpp"
#include "run.hpp"

namespace tessera::cpu {
namespace {

// `constant` stands in for the source.
template <class T>
void move_piece(const kernels::Borders& k, int64_t row, const Ref& ref, Range columns, std::optional<float> constant) {
  using enum kernels::Borders::Move;
  T *from = ref ? ref.as<T>() + row * columns.size() : nullptr, *to = k.whole.as<T>() + row * k.columns + columns.begin;
  if (k.move == take) std::swap(from, to);
  if (k.move == add) {
    for_lanes(columns.size(), [=](int64_t i) { to[i] = T(float(to[i]) + (constant ? *constant : float(from[i]))); });
  } else if (constant) {
    std::fill_n(to, columns.size(), T(*constant));
  } else {
    std::copy_n(from, columns.size(), to);
  }
}

}  // namespace

void run(const kernels::Borders& k) {
  const auto only_if = [](bool wanted, float value) { return wanted ? std::optional(value) : std::nullopt; };
  with_real_type(k.type, [&]<class T>(T) {
    for_rows(k.rows, k.moved(), [&](int64_t row) {
      if (k.first) move_piece<T>(k, row, k.first, {0, k.before}, only_if(k.lacks_first(), k.fill));
      if (k.middle || k.move == kernels::Borders::Move::put)
        move_piece<T>(k, row, k.middle, {k.before, k.columns - k.after}, only_if(!k.middle, 0));
      if (k.last) move_piece<T>(k, row, k.last, {k.columns - k.after, k.columns}, only_if(k.lacks_last(), k.fill));
    });
  });
}

}  // namespace tessera::cpu
