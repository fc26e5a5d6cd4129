#include "parts.hpp"

namespace tessera::ops {

kernels::Interleaving Exchange::pieces(int64_t rows, const Shape& segments) const {
  kernels::Interleaving shape{rows, among_.parts};
  for (size_t index = 0; index < segments.size(); ++index) shape.segments[index] = segments[index] * size_of(type_);
  return shape;
}

Ref Exchange::regrouped(const kernels::Interleaving& shape, bool to_parts, Ref in) const {
  if (shape.parts == 1 || (shape.rows == 1 && shape.segments[1] == 0)) return in;
  const Ref out = at_.temporary("regrouped", shape.whole_bytes());
  at_.emit(kernels::Regroup{shape, to_parts, in, out});
  return out;
}

Ref Exchange::gather(const kernels::Interleaving& shape, Ref own) const {
  return regrouped(shape, false,
                   at_.collective(CollectiveKind::all_gather, type_, shape.part_bytes() / size_of(type_), own, among_));
}

Ref Exchange::sum(const kernels::Interleaving& shape, Ref whole) const {
  return at_.collective(CollectiveKind::reduce_scatter, type_, shape.part_bytes() / size_of(type_),
                        regrouped(shape, true, whole), among_);
}

void Exchange::trade(const kernels::Interleaving& leaving, Ref in, const kernels::Interleaving& arriving,
                     Ref out) const {
  const Ref arrived = at_.collective(CollectiveKind::all_to_all, type_, leaving.part_bytes() / size_of(type_),
                                     regrouped(leaving, true, in), among_);
  at_.emit(kernels::Regroup{arriving, false, arrived, out});
}

}  // namespace tessera::ops
