#include "gemm_admission.hpp"

namespace tessera::cuda {
namespace {

// On Hopper, cuBLASLt from CUDA 12.6 Update 2 until 13.4 Update 1 can then return wrong sums (NVIDIA's bug 6580689).
// The rule holds for every card and release, so that a wrong guess at either cannot let one through.
bool may_sum_wrongly(Suggestion algorithm, int64_t k) {
  return algorithm.id == 66 && algorithm.splits > 1 && k % algorithm.splits != 0;
}

}  // namespace

std::vector<int> sound_algorithms(const GemmLayout& layout,
                                  const std::function<std::vector<Suggestion>(bool may_split)>& suggest) {
  const int64_t k = layout.a.transposed ? layout.a.rows : layout.a.columns;
  std::vector<int> sound;
  for (const bool may_split : {true, false}) {
    const std::vector<Suggestion> suggestions = suggest(may_split);
    for (int position = 0; position < std::ssize(suggestions); ++position) {
      if (!may_sum_wrongly(suggestions[position], k)) sound.push_back(position);
    }
    if (!sound.empty() || suggestions.empty()) break;
  }
  return sound;
}

bool may_tune(const Gemm& gemm, bool deterministic) {
  // Only GEMMs too small to be worth timing are granted less.
  if (gemm.workspace_bytes < digest_lanes * size_of(DType::i32)) return false;
  // With this many results, another order of summation changes at least one, even after rounding to bf16.
  constexpr int64_t fewest_results = int64_t{1} << 19;
  return !deterministic || gemm.m * gemm.n >= fewest_results;
}

std::vector<int> admitted_algorithms(std::span<const std::optional<Digest>> results, bool deterministic) {
  std::vector<int> admitted;
  for (int algorithm = 0; algorithm < std::ssize(results); ++algorithm) {
    if (!results[algorithm]) continue;
    if (!deterministic || admitted.empty() || results[algorithm] == results[admitted.front()]) {
      admitted.push_back(algorithm);
    }
  }
  return admitted;
}

}  // namespace tessera::cuda
