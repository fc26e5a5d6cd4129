#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "gemm.hpp"
#include "tessera/kernels/matmul.hpp"

// Which GEMMs are tuned, and which of their algorithms may be chosen. Nothing here calls cuBLASLt.
namespace tessera::cuda {

// Hashes that together cover a GEMM's result. They are formed in its workspace.
using Digest = std::vector<uint32_t>;
inline constexpr int64_t digest_lanes = int64_t{1} << 18;

// One of cuBLASLt's suggestions, by its CUBLASLT_ALGO_CONFIG_ID and CUBLASLT_ALGO_CONFIG_SPLITK_NUM.
struct Suggestion {
  int32_t id = 0, splits = 1;
};

// The positions of those that may run, in what `suggest` returned last. If none may, it is asked again, for algorithms
// that do not split a sum.
std::vector<int> sound_algorithms(const GemmLayout& layout,
                                  const std::function<std::vector<Suggestion>(bool may_split)>& suggest);

bool may_tune(const Gemm& gemm, bool deterministic);

// From each algorithm's result on the same operands, which is missing where cuBLASLt refused to run it.
// A deterministic job admits only those with the bits of the first that ran.
std::vector<int> admitted_algorithms(std::span<const std::optional<Digest>> results, bool deterministic);

}  // namespace tessera::cuda
