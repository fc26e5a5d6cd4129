#pragma once

#include <string>
#include <vector>

#include "tessera/selftest/kernel_check.hpp"

// Both are collective, write their results to the log, and return false if anything failed on any rank.
// They take the cases whose name contains `only`, and refuse if there is none.
namespace tessera {

// The ranks share out the kernel cases, and then check their communication together.
bool run_selftest(Device& device, const Job& job, const std::vector<CaseSizes>& sizes, const std::string& only);

// Rank 0 times the kernels of a training step.
bool run_kernel_timings(Device& device, const Job& job, const std::string& only);

}  // namespace tessera
