#pragma once

#include "tessera/ops/ops.hpp"

namespace tessera::ops {

// The three products of y[t,o] = x[t,i] w, for a weight stored either way round.
struct LinearMatmuls {
  int64_t tokens = 0, in = 0, out = 0;
  WeightOrder order{};
  DType type{};

  kernels::Matmul forward(Ref x, Ref w, Ref y) const {
    return {tokens, out, in, false, order == WeightOrder::out_in, false, type, type, x, w, {}, y};
  }
  kernels::Matmul input_gradient(Ref dy, Ref w, Ref dx) const {
    return {tokens, in, out, false, order == WeightOrder::in_out, false, type, type, dy, w, {}, dx};
  }
  kernels::Matmul weight_gradient(Ref x, Ref dy, Ref dw) const {
    if (order == WeightOrder::out_in) return {out, in, tokens, true, false, true, type, DType::f32, dy, x, {}, dw};
    return {in, out, tokens, true, false, true, type, DType::f32, x, dy, {}, dw};
  }
  Cost cost() const {
    const double matmul = 2 * static_cast<double>(tokens) * static_cast<double>(in * out);
    return {matmul, 2 * matmul};
  }
};

inline LinearMatmuls matmuls_of(const TensorType& x, const TensorType& weight, WeightOrder order) {
  return {x.rows(), x.columns(), weight.shape[order == WeightOrder::out_in ? 0 : 1], order, x.dtype};
}

}  // namespace tessera::ops
