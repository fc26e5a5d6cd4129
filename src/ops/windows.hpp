#pragma once

#include "tessera/ops/ops.hpp"

namespace tessera::ops {

inline kernels::WindowShape window_shape(const TensorType& x, int64_t out_channels, const Window& window) {
  const auto axis = [&](size_t side) {
    return kernels::WindowAxis{x.shape.at(2 + side), window.kernel[side], window.stride[side], window.padding[side]};
  };
  return {x.shape.at(0), x.shape.at(1), out_channels, axis(0), axis(1), x.dtype};
}

inline TensorType result_of(const kernels::WindowShape& shape) {
  return {{shape.samples, shape.out_channels, shape.rows.out(), shape.columns.out()}, shape.type};
}

}  // namespace tessera::ops
