#pragma once

#include "activation.hpp"
#include "attention.hpp"
#include "batch_norm.hpp"
#include "convolution.hpp"
#include "elementwise.hpp"
#include "embedding.hpp"
#include "fp8.hpp"
#include "grouped_norms.hpp"
#include "loss.hpp"
#include "matmul.hpp"
#include "muon.hpp"
#include "norm.hpp"
#include "optimizer.hpp"
#include "pointwise.hpp"
#include "pooling.hpp"
#include "reduction.hpp"
#include "resample.hpp"
#include "shards.hpp"
#include "softmax.hpp"
#include "spectral.hpp"
#include "strided.hpp"
#include "tessera/kernels/kernel.hpp"

namespace tessera::cuda {

template <class Launcher>
void run_kernel(const Kernel& kernel, Launcher& launcher) {
  std::visit([&](const auto& k) { run(k, launcher); }, kernel);
}

}  // namespace tessera::cuda
