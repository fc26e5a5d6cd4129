#include "catch.hpp"
#include "lowering/setup.hpp"
#include "planner/plans.hpp"

using namespace tessera;
using namespace tessera::test;

namespace {

// Its kinds of kernel, and of collective on each communicator.
std::set<std::string> kinds_of_work(const JobProgram& step) {
  std::set<std::string> kinds;
  for (const Program& program : step.programs) {
    for (const Routine& routine : program.routines) {
      for (const Kernel& kernel : routine.kernels) kinds.emplace(name_of(kernel));
    }
    for (const Instruction& instruction : program.instructions) {
      if (const auto* launch = std::get_if<Launch>(&instruction.operation))
        kinds.insert(
            fmt::format("{}{}", name_of(launch->kernel()), instruction.stream == host_stream ? " on host" : ""));
      if (const auto* own = std::get_if<Collective>(&instruction.operation))
        kinds.insert(fmt::format("{} {}", step.communicators[own->communicator].name, static_cast<int>(own->kind)));
      if (const auto* own = std::get_if<Exchange>(&instruction.operation))
        kinds.insert(step.communicators[own->communicator].name);
    }
  }
  return kinds;
}

}  // namespace

TEST_CASE("A miniature does all kinds of work that its plan does, at a cost that follows no size", "[planner]") {
  const std::string mesh = "parallel.sharding=megatron parallel.microbatch_size=1 ";
  std::string middle;
  for (int stage = 0; stage < 30; ++stage) middle += "4,";
  const std::vector<std::tuple<int, std::string, std::string>> jobs = {
      {1, mesh + "memory.device_budget=40GB memory.host_budget=128GiB", llama3_8b_deck},
      {8, mesh + "parallel.data=8 memory.device_budget=24GB train.batch_size=32", llama3_8b_deck},
      {4096,
       mesh +
           "model.layers=126 model.width=16384 model.heads=128 model.ffn_width=53248 train.batch_size=2048 "
           "parallel.tensor=8 parallel.pipeline=16 parallel.schedule=interleaved parallel.virtual_stages=2 "
           "memory.recompute=full "
           "memory.shard_param_frac=0 parallel.sequence_parallel=true parallel.stage_layers=3," +
           middle + "3",
       llama3_8b_deck},
      {64, "parallel.tensor=8 parallel.pipeline=2 parallel.schedule=zb_h1", unet_deck(4, 64, 2048, 16)}};
  for (const auto& [ranks, keys, deck] : jobs) {
    CAPTURE(ranks, keys);
    const Asked asked(ranks, keys, deck);
    const PlannedModel model = plan_model(asked.request);
    const Miniature miniature = plan_miniature(asked.request, model).value();
    CHECK_NOTHROW(verify_all(miniature.compiled));
    CHECK(miniature.plan.schedule == model.plan.schedule);
    CHECK(miniature.plan.stage_starts.size() == model.plan.stage_starts.size());
    const std::set<std::string> small = kinds_of_work(miniature.compiled.step());
    for (const std::string& kind : kinds_of_work(model.step())) CHECK((small.contains(kind) ? kind : "") == kind);
    CHECK((miniature.compiled.offload_bytes > 0) == (model.compiled.offload_bytes > 0));
    const Cost cost = miniature.reference.graph.cost();
    CHECK(cost.forward + cost.backward < 2e9);
  }
}
