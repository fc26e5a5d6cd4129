#include <algorithm>
#include <utility>

#include "kernel_list.hpp"

namespace tessera::lowering {
namespace {

using kernels::Quantize;

// The earlier kernel makes both copies. Weights are rounded where they are needed, so that no copy of them waits.
void join_quantizers(KernelList& list) {
  std::map<int, size_t> latest;  // By the value that it rounds.
  for (const Item& item : std::exchange(list.items, {})) {
    const auto* later = std::get_if<Quantize>(item.kernel());
    if (later != nullptr && list.values[later->x.slot].role == Role::activation) {
      if (const auto found = latest.find(later->x.slot); found != latest.end()) {
        Item& earlier = list.items[found->second];
        auto& both = std::get<Quantize>(*earlier.kernel());
        Ref& lacking = later->by_rows ? both.by_rows : both.by_columns;
        if (!lacking && both.x == later->x && both.range == later->range && earlier.section == item.section &&
            (earlier.pass == Pass::forward) == (item.pass == Pass::forward)) {
          lacking = later->by_rows ? later->by_rows : later->by_columns;
          continue;
        }
      }
      latest[later->x.slot] = list.items.size();
    }
    list.items.push_back(item);
  }
}

// Each of these returns whether `producer` now does all that `next` did.
bool absorb_into_swiglu(Kernel& producer, Quantize next, bool read_elsewhere) {
  constexpr auto silu = kernels::ActivationFunction::silu;
  const Ref wide = read_elsewhere ? next.x : Ref{};
  if (const auto* forward = std::get_if<kernels::SwiGlu>(&producer);
      forward != nullptr && forward->function == silu && forward->y == next.x) {
    next.source = Quantize::Source::swiglu;
    next.x = forward->x;
  } else if (const auto* back = std::get_if<kernels::SwiGluBackward>(&producer);
             back != nullptr && back->function == silu && back->dx == next.x) {
    next.source = Quantize::Source::swiglu_gradient;
    next.x = back->x;
    next.dy = back->dy;
  } else {
    return false;
  }
  next.wide = wide;
  producer = next;
  return true;
}

// A norm sees one row at a time, so it leaves the transposed copy to `next`.
bool absorb_into_norm(Kernel& producer, Quantize& next, bool read_elsewhere) {
  const auto take = [&](auto& norm, Ref& result) {
    if (result != next.x || !next.by_rows || norm.width != next.matrix.columns) return false;
    norm.narrow = {next.by_rows, std::exchange(next.range, {})};
    if (!read_elsewhere) result = {};
    next.source = Quantize::Source::rounded;
    next.x = {};
    return !next.by_columns;
  };
  if (auto* forward = std::get_if<kernels::Norm>(&producer)) return take(*forward, forward->y);
  auto* back = std::get_if<kernels::NormBackward>(&producer);
  return back != nullptr && take(*back, back->dbranch);
}

}  // namespace

void fuse_quantizers(KernelList& list, const std::vector<int>& stage_of) {
  if (std::ranges::none_of(list.items,
                           [](const Item& item) { return std::get_if<Quantize>(item.kernel()) != nullptr; }))
    return;
  join_quantizers(list);
  const std::vector<Uses> uses = uses_of(list);
  for (Item& item : std::exchange(list.items, {})) {
    auto* next = std::get_if<Quantize>(item.kernel());
    Item* kept = list.items.empty() ? nullptr : &list.items.back();
    if (next != nullptr && kept != nullptr && kept->kernel() != nullptr && kept->pass == item.pass &&
        stage_of[kept->section] == stage_of[item.section]) {
      const bool read_elsewhere = uses[next->x.slot].count > 2;
      if (absorb_into_swiglu(*kept->kernel(), *next, read_elsewhere) ||
          absorb_into_norm(*kept->kernel(), *next, read_elsewhere))
        continue;
    }
    list.items.push_back(item);
  }
}

}  // namespace tessera::lowering
