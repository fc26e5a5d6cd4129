#pragma once

#include <optional>
#include <vector>

#include "tessera/analysis/verifier.hpp"
#include "tessera/core/units.hpp"
#include "tessera/lowering/lower.hpp"
#include "tessera/models/model.hpp"
#include "tessera/pipeline/stages.hpp"

namespace tessera::test {

inline const Architecture gpt2 = {Family::gpt2, 12, 768, 12, 12, 64, 3072, 50257, 1024, false, true, 0, 1e-5};
inline const Architecture llama3_8b = {Family::llama, 32,   4096,  32,    8,   128, 14336,
                                       128256,        8192, false, false, 5e5, 1e-5};

struct Setup {
  Architecture architecture = gpt2;
  int64_t sequence = 1024;
  double dropout = 0;
  Plan plan = {.target = {DeviceKind::cuda},
               .compute = DType::bf16,
               .microbatch_size = 4,
               .microbatches = 2,
               .chunk_bytes = 32 * MiB};
  OptimizerSettings optimizer;
  bool sequence_parallel = false;
  std::optional<uint64_t> strategy_seed;
  bool training = true;
  std::vector<std::string> freeze;

  CompiledModel compile(Graph graph) const {
    Plan whole = plan;
    whole.strategies = strategy_seed ? random_strategies(graph, plan.mesh, *strategy_seed)
                                     : megatron_strategies(graph, plan.mesh, sequence_parallel);
    whole.stage_starts =
        plan.stage_starts.size() > 1 ? plan.stage_starts : balanced_cuts(graph, make_schedule(plan.schedule_request()));
    return lower(std::move(graph), whole, training ? make_optimizer(optimizer).get() : nullptr);
  }
  CompiledModel compile() const {
    return compile(build_model({architecture, plan.microbatch_size * plan.mesh.data(), sequence, plan.compute, 0.02,
                                dropout, 1, 64 * MiB, plan.mesh.tensor(), freeze}));
  }
};

inline void verify_all(const CompiledModel& model) {
  for (const auto& [name, job] : model.entry_points) verify(job);
}

template <class Operation>
std::vector<int> indices_of(const Program& program) {
  std::vector<int> found;
  for (int index = 0; index < std::ssize(program.instructions); ++index) {
    if (std::holds_alternative<Operation>(program.instructions[index].operation)) found.push_back(index);
  }
  return found;
}

}  // namespace tessera::test
