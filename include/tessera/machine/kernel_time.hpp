#pragma once

#include "tessera/kernels/kernel.hpp"
#include "tessera/machine/cluster.hpp"

namespace tessera {

// Both leave out the workspace. The second counts twice what is both read and written.
double operand_bytes(const Kernel& kernel);
double traffic_bytes(const Kernel& kernel);

// docs/internals/simulator.md gives the laws.
double kernel_seconds(const Kernel& kernel, const Processor& processor);

}  // namespace tessera
