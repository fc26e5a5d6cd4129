#pragma once

#include "../shape_checks.hpp"

namespace tessera::ops {

// Those of a dense tensor, but 0 along an axis of size 1, where it may be repeated.
inline Shape strides_of(const Shape& shape) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) strides[axis] = shape[axis] == 1 ? 0 : stride;
  return strides;
}

// Over a tensor of shape `whole`, through two that broadcast to it. `b` may be empty.
inline kernels::StridedLoops loops_over(const Shape& whole, const Shape& a, const Shape& b = {}) {
  const Shape in_a = strides_of(a), in_b = b.empty() ? Shape(a.size()) : strides_of(b);
  kernels::StridedLoops loops;
  for (size_t axis = 0; axis < whole.size(); ++axis) loops.push({whole[axis], in_a[axis], in_b[axis]});
  return loops;
}

// The kernel, still without operands, that sums a tensor, or its products with one of shape `b`, down to `result`.
inline kernels::Reduce reduction_to(const Shape& result, const TensorType& whole, const Shape& b = {}) {
  Shape summed = whole.shape;
  for (size_t axis = 0; axis < summed.size(); ++axis) summed[axis] /= result[axis];
  return {loops_over(result, whole.shape, b), loops_over(summed, whole.shape, b), whole.dtype};
}

inline void require_few_axes(size_t rank) {
  constexpr size_t most = kernels::StridedLoops::most - 1;
  if (rank > most + 1) refuse_shape("has samples of {} axes, and the limit is {}", rank - 1, most);
}

}  // namespace tessera::ops
