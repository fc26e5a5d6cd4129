#pragma once

#include <functional>

#include "../runtime.hpp"
#include "attention_slices.hpp"
#include "tessera/kernels/kernel.hpp"

namespace tessera::cuda {

// Whether `launch_fused` gives the blocked path's results on random operands, which it writes over the kernel's.
// Some releases of cuDNN accept a ragged graph and then compute it wrongly.
bool passes_ragged_trial(const AttentionOperands& operands, cudaStream_t stream,
                         const std::function<void(const Kernel&)>& launch_blocked,
                         const std::function<void()>& launch_fused);

}  // namespace tessera::cuda
