#include "halos.hpp"

#include "../grids/windows.hpp"

namespace tessera::ops {

std::optional<HaloSizes> halos_of_window(const Graph& graph, TensorId x, const Shape& image, const Shape& windows,
                                         const Window& window) {
  const std::optional<size_t> dimension = graph.context_dimension(x);
  if (!dimension || image.size() != 2 + window.kernel.size()) return std::nullopt;
  const kernels::WindowAxis axis = axis_of(window, *dimension - 2, image[*dimension]);
  const HaloSizes sizes{*dimension, axis.padding, std::max<int64_t>(axis.reach() - axis.padding - axis.stride, 0)};
  const int64_t parts = graph.context.parts, count = windows[*dimension];
  const bool aligned = count * axis.stride == axis.size && count == axis.out() && count % parts == 0;
  return aligned && std::max(sizes.before, sizes.after) <= axis.size / parts ? std::optional(sizes) : std::nullopt;
}

LineEnds LineEnds::within(const Split& domain, float fill) const {
  LineEnds bounded = *this;
  bounded.domain_ = domain;
  bounded.fill_ = fill;
  return bounded;
}

void LineEnds::move(kernels::Borders::Move kind, Ref lines, int64_t length, const Ends& ends, Ref middle) const {
  const int64_t inner = lines_.inner;
  at_.emit(kernels::Borders{kind, lines_.outer, length * inner, first_ * inner, last_ * inner, lines_.type, lines,
                            ends.first, middle, ends.last, domain_.part, domain_.parts, fill_});
}

Ends LineEnds::take(Ref lines, int64_t length, Ref middle) const {
  const Ends ends{first_ > 0 ? buffer("first", first_) : Ref{}, last_ > 0 ? buffer("last", last_) : Ref{}};
  move(kernels::Borders::Move::take, lines, length, ends, middle);
  return ends;
}

Ref LineEnds::surround(const Ends& ends, int64_t between, Ref middle) const {
  const Ref lines = buffer("surrounded", first_ + between + last_);
  move(kernels::Borders::Move::put, lines, first_ + between + last_, ends, middle);
  return lines;
}

void LineEnds::add(const Ends& ends, Ref lines, int64_t length) const {
  move(kernels::Borders::Move::add, lines, length, ends, {});
}

Halos::Halos(Emitter& at, const View& shard, const HaloSizes& sizes, float fill)
    : at_(at),
      sizes_(sizes),
      among_(shard.splits[sizes.dimension]),
      type_(shard.type.dtype),
      length_(shard.type.shape[sizes.dimension]),
      fill_(fill),
      own_(at, shard.type, sizes.dimension, sizes.after, sizes.before),
      halos_(at, shard.type, sizes.dimension, sizes.before, sizes.after) {}

Ends Halos::exchange(const Ends& ends, int64_t first, int64_t last) const {
  const auto shift = [&](CollectiveKind kind, Ref end, int64_t length) {
    return length > 0 ? at_.collective(kind, type_, own_.elements(length), end, among_) : Ref{};
  };
  return {shift(CollectiveKind::shift_up, ends.last, last), shift(CollectiveKind::shift_down, ends.first, first)};
}

Ends Halos::fetch(Ref x) const { return exchange(own_.take(x, length_), sizes_.after, sizes_.before); }

Ref Halos::surround(const Ends& ends, int64_t between, Ref middle) const {
  return halos(fill_).surround(ends, between, middle);
}

Ends Halos::send_back(Ref extended, int64_t between, Ref middle) const {
  return exchange(halos(0).take(extended, sizes_.before + between + sizes_.after, middle), sizes_.before, sizes_.after);
}

}  // namespace tessera::ops
