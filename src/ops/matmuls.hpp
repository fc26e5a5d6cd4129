#pragma once

#include "tessera/ops/ops.hpp"

namespace tessera::ops {

// The three matmuls of y[t,o] = x[t,i] w, for a weight stored either way round.
struct LinearMatmuls {
  int64_t tokens = 0, in = 0, out = 0;
  WeightOrder order{};
  DType type{};

  kernels::Matmul forward(Ref x, Ref w, Ref y) const {
    return {.m = tokens,
            .n = out,
            .k = in,
            .b_transposed = order == WeightOrder::out_in,
            .in_type = type,
            .out_type = type,
            .a = x,
            .b = w,
            .c = y};
  }
  kernels::Matmul input_gradient(Ref dy, Ref w, Ref dx) const {
    return {.m = tokens,
            .n = in,
            .k = out,
            .b_transposed = order == WeightOrder::in_out,
            .in_type = type,
            .out_type = type,
            .a = dy,
            .b = w,
            .c = dx};
  }
  kernels::Matmul weight_gradient(Ref x, Ref dy, Ref dw) const {
    const bool out_in = order == WeightOrder::out_in;
    return {.m = out_in ? out : in,
            .n = out_in ? in : out,
            .k = tokens,
            .a_transposed = true,
            .accumulate = true,
            .in_type = type,
            .out_type = DType::f32,
            .a = out_in ? dy : x,
            .b = out_in ? x : dy,
            .c = dw};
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
