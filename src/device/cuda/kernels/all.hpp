#pragma once

#include "activation.hpp"
#include "borders.hpp"
#include "elementwise.hpp"
#include "embedding.hpp"
#include "fp8.hpp"
#include "grids/batch_norm.hpp"
#include "grids/convolution.hpp"
#include "grids/pooling.hpp"
#include "grids/resample.hpp"
#include "grids/spectral.hpp"
#include "grouped_norms.hpp"
#include "loss.hpp"
#include "matmul.hpp"
#include "muon.hpp"
#include "norm.hpp"
#include "optimizer.hpp"
#include "pointwise.hpp"
#include "reduction.hpp"
#include "sequences/attention.hpp"
#include "sequences/causal_convolution.hpp"
#include "sequences/delta_rule.hpp"
#include "sequences/experts.hpp"
#include "shards.hpp"
#include "softmax.hpp"
#include "strided.hpp"
#include "tessera/kernels/kernel.hpp"

namespace tessera::cuda {

template <class Launcher>
void run_kernel(const Kernel& kernel, Launcher& launcher) {
  std::visit([&](const auto& k) { run(k, launcher); }, kernel);
}

}  // namespace tessera::cuda
