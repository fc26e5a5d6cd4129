#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tessera/device/device.hpp"

namespace tessera {

// A kernel and the conditions to try it under. Of each Ref, it only matters whether it is present, and how far its
// offset is from an aligned address.
struct KernelCase {
  Kernel kernel;
  bool in_place = false;
  std::string shifted;   // The operand that starts one element past an aligned address, if any.
  double deviation = 1;  // Of the random inputs.
  StepTotals totals{.gradient_squares = 16, .loss = 3};
  int32_t part = 0;  // The shard's position, which for dropout is that of its columns.
  int32_t row_part = 0;
  std::optional<int64_t> gpu_workspace_bytes;  // In place of the usual grant.
  // What the device runs instead of `kernel`: the same with many times the rows, which repeat those of `kernel`.
  std::optional<Kernel> enlarged;
  // Its sizes are a user's, where a few values may nearly cancel, so it gets wider tolerances.
  bool any_sizes = false;

  std::string name() const;
};

enum class CaseSizes : uint8_t {
  awkward,  // Small, and chosen to reach every path.
  full,     // Those of GPT-2 124M and Qwen2.5-1.5B.
  huge,     // More than 2^31 elements.
};

std::vector<KernelCase> kernel_cases(CaseSizes sizes);

enum class Verdict : uint8_t { passed, failed, skipped };

struct CheckResult {
  Verdict verdict = Verdict::passed;
  double error = 0;     // The largest relative error of an output, by norm.
  std::string message;  // Why it did not pass.
  std::string choice;   // What Device::prepare said, if anything.
  std::string path;     // As Device::fast_path.
};

// Runs the case on the device and on the reference kernels. It also fails if the kernel changes an input or the bytes
// around an operand, gives other bits on a second run though the target is deterministic, or throws.
// It is skipped if the device has too little memory.
CheckResult check_kernel(Device& device, const KernelCase& test);

// Whether it is a product, a convolution, a pooling or attention, for which a library chooses an algorithm by the
// sizes.
bool can_check_samples(const Kernel& kernel);
// Runs such a case on the device, and compares some elements of each output with plain sums of about `terms` terms in
// all. Its cost on the host does not follow the kernel's size.
CheckResult check_samples(Device& device, const KernelCase& test, int64_t terms);

// The kernels of a training step of GPT-2 124M and Qwen2.5-1.5B on so many tokens, a multiple of 1024.
std::vector<KernelCase> timing_cases(int64_t tokens);

struct KernelTiming {
  double seconds = 0;
  double bytes = 0;       // Read plus written.
  double operations = 0;  // Floating-point, for matmuls, convolutions and attention only.
};

// Empty if the device has too little memory.
std::optional<KernelTiming> time_kernel(Device& device, const KernelCase& test);

}  // namespace tessera
