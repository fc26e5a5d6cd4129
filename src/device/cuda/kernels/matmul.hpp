#pragma once

#include "../cublas/gemm.hpp"
#include "../launch/map.hpp"
#include "activation.hpp"
#include "elementwise.hpp"

namespace tessera::cuda {

// A thread for each element. It is slow, and serves only where cuBLASLt offers no algorithm.
template <class In, class Out>
struct GemmBody {
  Gemm p;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Place in_column = place_of(index, p.m);
    const Place in_batch = place_of(in_column.row, p.n);
    const int64_t i = in_column.column;
    const int64_t j = in_batch.column;
    const auto element = [&](const Matrix& matrix, int64_t row, int64_t column) {
      const int64_t within = matrix.transposed ? row * matrix.leading + column : column * matrix.leading + row;
      return in_batch.row * matrix.batch_stride + within;
    };
    float sum = 0;
    for (int64_t l = 0; l < p.k; ++l) {
      sum += static_cast<float>(static_cast<const In*>(p.a.data)[element(p.a, i, l)]) *
             static_cast<float>(static_cast<const In*>(p.b.data)[element(p.b, l, j)]);
    }
    sum *= p.scale;
    Out& result = static_cast<Out*>(p.c.data)[element(p.c, i, j)];
    if (p.bias != nullptr) sum += static_cast<float>(static_cast<const Out*>(p.bias)[i]);
    result = Out(p.accumulate ? static_cast<float>(result) + sum : sum);
  }
};

template <class Launcher>
void multiply(Launcher& launcher, const Gemm& gemm) {
  if (launcher.multiply(gemm)) return;
  with_real_type(gemm.a.type, [&]<class In>(In) {
    with_real_type(gemm.c.type, [&]<class Out>(Out) {
      map_range<1>(launcher, GemmBody<In, Out>{gemm}, {0, gemm.batch * gemm.m * gemm.n});
    });
  });
}

template <class Launcher>
void run(const kernels::Matmul& k, Launcher& launcher) {
  multiply(launcher, gemm_of(k));
}

template <class Launcher>
void run(const kernels::BatchedMatmul& k, Launcher& launcher) {
  multiply(launcher, gemm_of(k));
}

template <class Launcher>
void run(const kernels::FusedMatmul& k, Launcher& launcher) {
  if (!k.is_gated()) {
    const Gemm gemm = gemm_of(k);
    if (gemm.bias != k.bias.address)
      run(kernels::Convert{k.n, DType::bf16, DType::f32, k.bias, k.workspace.memory}, launcher);
    if (launcher.multiply(gemm)) return;
  }
  k.run_apart([&](const auto& part) { run(part, launcher); });
}

}  // namespace tessera::cuda
