#pragma once

#include "tessera/device/device.hpp"

namespace tessera::test {

struct EmulatedGpu {
  int64_t resident_blocks = 0;
  int64_t shared_bytes = 0;
  bool has_algorithms = true;     // Otherwise its cuBLASLt and cuDNN have no algorithm for anything.
  int64_t workspace_divisor = 1;  // Attention gets only this part of its grant.
};

// The CUDA back end's own kernels and host code, over the emulator and plain loops in place of the libraries.
std::unique_ptr<Device> emulated_device(const EmulatedGpu& gpu);

}  // namespace tessera::test
