#pragma once

#include "tessera/kernels/kernel.hpp"
#include "tessera/machine/cluster.hpp"

namespace tessera {

// Of products, convolutions and the causal half of attention; 0 for other kernels. A multiply-add is two.
double matmul_operations(const Kernel& kernel);

// Both leave out the workspace. The second counts twice what is both read and written.
double operand_bytes(const Kernel& kernel);
double traffic_bytes(const Kernel& kernel);

// What the arithmetic of any other kernel is worth at a processor's vector rate.
double vector_operations(const Kernel& kernel);

// docs/internals/simulator.md gives the laws.
double kernel_seconds(const Kernel& kernel, const Processor& processor);

}  // namespace tessera
