#pragma once

#include <functional>

#include "device/cuda/launch/thread.hpp"

// Runs CUDA kernels on the host, with a fiber for each thread.
namespace tessera::test {

// Warps run one at a time up to each barrier, so a kernel that lacks one gives a result that depends on `backwards`.
// Fails on what a GPU rejects: a bad grid, a misaligned access, a divergent barrier or shuffle, or writing past the
// block's shared memory.
void emulate(const cuda::Grid& grid, int most_threads, bool backwards, const std::function<void()>& kernel);

}  // namespace tessera::test
