#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "cublas/gemm_admission.hpp"
#include "runtime.hpp"
#include "tessera/kernels/kernel.hpp"

namespace tessera::cuda {

using Launch = std::function<void(const Kernel&)>;

// Compares ways to compute one kernel. It overwrites all of the operands, and the end of the workspace.
class Trial {
 public:
  // False, with nothing queued, if the library refuses it.
  using Way = std::function<bool()>;
  static Way never_refused(const std::function<void()>& queue);

  // `fill_saved` replaces the inputs for which noise will not do.
  Trial(const Kernel& kernel, cudaStream_t stream, std::function<void()> fill_saved = {});

  // The first way, unless a faster one gives its very bits, or need not. Missing if none runs.
  std::optional<int> fastest(const std::vector<Way>& ways, bool same_bits) const;
  // In milliseconds.
  std::vector<float> times_of(const std::vector<Way>& ways) const;

 private:
  void fill(bool inputs_too) const;
  std::optional<Digest> result_of(const Way& way) const;

  std::vector<Operand> operands_;
  Workspace workspace_;
  cudaStream_t stream_;
  std::function<void()> fill_saved_;
};

}  // namespace tessera::cuda
