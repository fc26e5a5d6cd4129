#include "gated_products.hpp"

#include "../launch/pack.hpp"
#include "gated_gemm.hpp"

namespace tessera::cuda {
namespace {

std::array<int64_t, 4> shape_of(const kernels::FusedMatmul& k) { return {k.m, k.n, k.k, k.keeps_product() ? 0 : 1}; }

bool suits_cutlass(const kernels::FusedMatmul& k) {
  return k.is_gated() && !k.bias && k.b_transposed == k.keeps_product() && k.n % (2 * pack_size<BFloat16>) == 0 &&
         k.k % pack_size<BFloat16> == 0 && aligned(k.a, k.b, k.beside, k.c);
}

// The first half of a forward product.
Gemm gates_of(const kernels::FusedMatmul& k) {
  Gemm gates = gemm_of(k.product());
  gates.m /= 2;
  return gates;
}

}  // namespace

bool GatedProducts::run(const kernels::FusedMatmul& k, cudaStream_t stream) {
  GatedGemm gemm{!k.keeps_product(), k.m, k.n, k.k, k.a.as<BFloat16>(), k.b.as<BFloat16>(), k.beside.as<BFloat16>(),
                 k.c.as<BFloat16>()};
  if (!gemm.backward) {
    if (!blas_.multiply(gates_of(k), stream)) return false;
    gemm.n /= 2;
    gemm.b += gemm.n * gemm.k;
  }
  return queue_gated_gemm(gemm, multiprocessors_, stream);
}

bool GatedProducts::is_admitted(const kernels::FusedMatmul& kernel) const {
  const auto found = admitted_.find(shape_of(kernel));
  return suits_cutlass(kernel) && found != admitted_.end() && found->second;
}

bool GatedProducts::launch(const Kernel& kernel, cudaStream_t stream) {
  const auto* fused = std::get_if<kernels::FusedMatmul>(&kernel);
  return fused != nullptr && is_admitted(*fused) && run(*fused, stream);
}

void GatedProducts::prepare(const kernels::FusedMatmul& kernel, cudaStream_t stream, const Launch& launch_apart) {
  if (!usable_ || !suits_cutlass(kernel) || !may_tune(gemm_of(kernel.product()), true) ||
      admitted_.contains(shape_of(kernel)))
    return;
  if (kernel.keeps_product()) tuner_.tune(kernel, gates_of(kernel), stream);
  const std::vector<Trial::Way> ways = {Trial::never_refused([&] { launch_apart(kernel); }),
                                        [&] { return run(kernel, stream); }};
  admitted_[shape_of(kernel)] = Trial(kernel, stream).fastest(ways, true) == 1;
}

void GatedProducts::reset(int multiprocessors) {
  multiprocessors_ = multiprocessors;
  admitted_.clear();
}

}  // namespace tessera::cuda
