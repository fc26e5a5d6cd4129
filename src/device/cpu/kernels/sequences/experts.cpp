// GroupedMatmul is beside the other products.
#include <numeric>

#include "../../../experts/routing.hpp"
#include "../../lane_team.hpp"
#include "../../matrix.hpp"
#include "../run.hpp"

namespace tessera::cpu {
namespace {

template <class T>
void sum_rows(const kernels::SpreadTokens& k, int64_t token) {
  constexpr int64_t band = 256;
  const int32_t* rows = k.dispatch.rows.as<int32_t>() + token * k.dispatch.slots;
  for (int64_t first = 0; first < k.width; first += band) {
    const int64_t count = std::min(band, k.width - first);
    alignas(64) float sums[band] = {};
    for (int64_t slot = 0; slot < k.dispatch.slots && rows[slot] >= 0; ++slot)
      add_to(count, k.by_row.as<T>() + rows[slot] * k.width + first, sums);
    convert(count, +sums, k.by_token.as<T>() + token * k.width + first);
  }
}

}  // namespace

void run(const kernels::Route& k) { for_lines(experts::RouteToken{k}, k.tokens, 4 * k.experts); }
void run(const kernels::Balance& k) { for_lines(experts::BalanceExpert{k}, k.experts, k.samples * k.sequence); }

void run(const kernels::RouteBackward& k) {
  with_real_type(k.type,
                 [&]<class T>(T) { for_lines(experts::DifferentiateRoute<T>{k}, k.samples * k.sequence, k.experts); });
}

// `rows` first holds each token's experts, and `offsets` counts up as their rows are dealt out.
void run(const kernels::SortChoices& k) {
  const kernels::Dispatch& d = k.dispatch;
  int32_t *offsets = d.offsets.as<int32_t>(), *choices = d.choices.as<int32_t>(), *rows = d.rows.as<int32_t>();
  for_rows(d.tokens, d.experts, [&](int64_t token) {
    int32_t *slot = rows + token * d.slots, *end = slot + d.slots;
    for (int32_t expert = 0; expert < d.experts && slot < end; ++expert) {
      if (k.weights.as<float>()[token * d.experts + expert] != 0) *slot++ = expert;
    }
    std::fill(slot, end, -1);
  });
  int32_t* next = offsets + 1;
  std::fill_n(offsets, d.experts + 1, 0);
  for (int64_t place = 0; place < d.room(); ++place) {
    if (rows[place] >= 0) ++next[rows[place]];
  }
  std::exclusive_scan(next, next + d.experts, next, 0);
  for (int64_t place = 0; place < d.room(); ++place) {
    if (rows[place] < 0) continue;
    const int32_t expert = std::exchange(rows[place], next[rows[place]]);
    choices[next[expert]++] = static_cast<int32_t>(place / d.slots * d.experts + expert);
  }
  std::fill(choices + d.used(), choices + d.room(), 0);
}

void run(const kernels::SpreadTokens& k) {
  const kernels::Dispatch& d = k.dispatch;
  with_real_type(k.type, [&]<class T>(T) {
    if (k.inverse) return for_rows(d.tokens, k.width, [&](int64_t token) { sum_rows<T>(k, token); });
    for_rows(d.used(), k.width, [&](int64_t row) {
      const int64_t token = d.choices.as<int32_t>()[row] / d.experts;
      std::copy_n(k.by_token.as<T>() + token * k.width, k.width, k.by_row.as<T>() + row * k.width);
    });
  });
}

void run(const kernels::ExpertGate& k) {
  with_real_type(k.type, [&]<class T>(T) {
    with_function(k.function,
                  [&]<class C>(C) { for_lines(experts::GateRow<T, C::value>{k}, k.dispatch.used(), k.width); });
  });
}

}  // namespace tessera::cpu
