#include "tessera/planner/planner.hpp"

#include "catch.hpp"
#include "lowering/setup.hpp"
#include "planner/plans.hpp"
#include "tessera/analysis/simulator.hpp"
#include "tessera/execute/start_up_policy.hpp"
#include "tessera/program/loop.hpp"

using namespace tessera;
using namespace tessera::test;

namespace {

PlannedModel restarted(const std::string& overrides, const PlannedModel& earlier,
                       int64_t device_bytes = 80'000'000'000) {
  Asked asked(1, overrides);
  asked.request.earlier_plan = earlier.json;
  asked.request.resources.device_bytes = device_bytes;
  return plan_model(asked.request);
}

const std::string megatron = " parallel.sharding=megatron ";

Simulation simulated(const PlannedModel& model) { return simulate(unrolled(model.step()), model.plan.cluster); }

std::string fractions(int shard, int optimizer, int parameters) {
  return fmt::format(" memory.shard_param_frac={} memory.offload_optim_frac={} memory.offload_param_frac={} ", shard,
                     optimizer, parameters);
}

}  // namespace

TEST_CASE("Llama-3 8B is planned for one 80 GB device and 128 GiB of host memory", "[planner]") {
  const PlannedModel model = planned(1, "");
  CHECK_NOTHROW(verify_all(model.compiled));
  CHECK(model.compiled.device_bytes <= 72'000'000'000);
  CHECK(model.compiled.host_bytes <= 128 * GiB);
  // The room that is left holds optimizer state.
  CHECK(model.compiled.device_bytes > 60'000'000'000);
  CHECK(model.compiled.host_bytes < 16 * model.compiled.graph.parameter_count());

  const PlannedModel again = restarted("", model);
  CHECK(again.reused);
  CHECK(again.json == model.json);
  // It fills its limit, but survives a little less free memory, and says when it does not.
  CHECK(restarted("", model, 76'000'000'000).reused);
  const PlannedModel smaller = restarted("", model, 64'000'000'000);
  CHECK((!smaller.reused && smaller.warnings.size() == 1));
  CHECK(!restarted("memory.max_prefetch=2", model).reused);
}

TEST_CASE("The spare tenth is used if nothing else fits, unless the deck sets the share", "[planner]") {
  const auto fits = [](int64_t budget, const std::string& keys) {
    try {
      return planned(1, fmt::format("model.layers=2 memory.device_budget={} {}", budget, keys)).compiled.device_bytes <=
             budget;
    } catch (const Error&) {
      return false;
    }
  };
  int64_t least = 12 * GiB;
  while (fits(least * 19 / 20, "memory.steady_cuda_cap_ratio=1")) least = least * 19 / 20;
  CHECK(fits(least, ""));
  CHECK(!fits(least, "memory.steady_cuda_cap_ratio=0.9"));

  // The same for a device that has just that, beside libraries and a spare gibibyte.
  Asked small(1, "model.layers=2");
  small.request.resources.device_bytes = least + 2 * GiB;
  CHECK(plan_model(small.request).compiled.device_bytes <= least);
}

TEST_CASE("A model that fits moves nothing", "[planner]") {
  for (const int ranks : {1, 4}) {
    const PlannedModel model = planned(ranks, medium);
    CHECK(model.compiled.offload_bytes == 0);
    for (const ChunkPlacement& home : model.compiled.states[0].placements)
      CHECK(home.weights == WeightPlacement::gathered);
  }
}

TEST_CASE("At any budget, automatic placement is no slower in simulation than a preset that fits", "[planner]") {
  int compared = 0;
  for (const int ranks : {1, 4}) {
    for (const double budget : {1.5, 3.0, 4.0, 6.0, 11.0, 16.0}) {
      const std::string setting = fmt::format("{} parallel.data={} train.batch_size={} memory.device_budget={}GiB ",
                                              medium + megatron, ranks, 4 * ranks, budget);
      const PlannedModel automatic = planned(ranks, setting + "memory.steady_cuda_cap_ratio=1");
      CHECK(static_cast<double>(automatic.compiled.device_bytes) <= budget * GiB);
      for (const std::string& preset :
           {fractions(0, 0, 0), fractions(1, 0, 0), fractions(1, 1, 0), fractions(1, 1, 1)}) {
        CAPTURE(setting, preset);
        try {
          const PlannedModel fixed = planned(ranks, setting + preset);
          CHECK(simulated(automatic).step_seconds <= simulated(fixed).step_seconds);
          ++compared;
        } catch (const Error& error) {
          CHECK(std::string(error.what()).starts_with("the model does not fit"));
        }
      }
    }
  }
  CHECK(compared > 24);
}

TEST_CASE("Where computation takes longer than transfers, four fifths of their time is hidden", "[planner]") {
  for (const auto& [ranks, placement] :
       {std::pair(8, fractions(1, 0, 0)), std::pair(8, fractions(1, 1, 0)), std::pair(8, fractions(1, 1, 1)),
        std::pair(1, fractions(1, 1, 1)),
        std::pair(1, std::string(" memory.device_budget=30GiB memory.recompute=none"))}) {
    const Simulation simulation =
        simulated(planned(ranks, fmt::format("{} parallel.data={} train.batch_size={} parallel.microbatch_size=12 {}",
                                             medium + megatron, ranks, 48 * ranks, placement)));
    const BusySeconds& busy = simulation.of_rank(0).busy;
    CAPTURE(ranks, placement, busy.compute, busy.collectives, busy.to_device, busy.to_host);
    REQUIRE(busy.compute > busy.collectives + busy.to_device + busy.to_host);
    CHECK(simulation.hidden_share() >= 0.8);
  }
}

TEST_CASE("A model that cannot fit is refused with its needs by kind, and with a budget that works", "[planner]") {
  CHECK_ERROR(bad_input, planned(1, "memory.host_budget=20GiB"), "does not fit", "on the device", "on the host",
              "of weights and optimizer state", "memory.host_budget = ");
  CHECK_ERROR(bad_input, planned(1, fractions(0, 0, 0)), "does not fit", "automatic placement");
  CHECK_ERROR(bad_input, planned(1, "memory.host_budget=1TiB"), "a rank has only");
  for (const std::string key : {"memory.device_budget", "memory.host_budget"}) {
    std::string message;
    try {
      planned(1, fmt::format("{} memory.device_budget=4GiB {}=50MiB", medium, key));
    } catch (const Error& error) {
      message = error.what();
    }
    CAPTURE(message);
    REQUIRE(message.find(key + " = ") != std::string::npos);
    const int64_t advised = std::stoll(message.substr(message.find(key + " = ") + key.size() + 3));
    CHECK_NOTHROW(planned(1, fmt::format("{} memory.device_budget=4GiB {}={}", medium, key, advised)));
  }
}

TEST_CASE("The plan keeps what the deck pins", "[planner]") {
  const Plan plan = planned(12, medium +
                                    "parallel.tensor=2 parallel.pipeline=3 parallel.schedule=fill_drain "
                                    "parallel.virtual_stages=2 parallel.microbatch_size=2 memory.recompute=full")
                        .plan;
  CHECK(std::tuple(plan.mesh.data(), plan.schedule, plan.stage_starts.size(), plan.microbatch_size,
                   plan.recomputed.size()) == std::tuple(2, "fill_drain", 6, 2, 14));
  CHECK(mesh_of(planned(6, medium + megatron + "parallel.data=1")) != std::tuple(2, 1, 3));
  CHECK(planned(6, medium + "parallel.stage_layers=4,5,3").plan.stage_starts == std::vector{0, 5, 10});
  CHECK(planned(6, medium + "parallel.schedule=chimera").plan.mesh.pipeline % 2 == 0);
  CHECK_ERROR(bad_input, planned(6, "parallel.tensor=4"), "the job has 6 rank(s)", "a multiple of 4");
  CHECK_ERROR(bad_input, planned(2, "parallel.pipeline=2 parallel.stage_layers=32"), "stage_layers has 1 number(s)",
              "2 stage(s)");
}

TEST_CASE("Sizes that do not divide are refused with those that would", "[planner]") {
  CHECK_ERROR(
      bad_input,
      planned(2, megatron + "parallel.tensor=2 model.heads=3 model.kv_heads=3 model.width=96 model.ffn_width=96"),
      "model.heads = 3", "parallel.tensor may be 1, 3", "model.heads may be 2 or 4");
  CHECK_ERROR(bad_input, planned(64, megatron + "parallel.tensor=64"), "model.heads = 32", "may be 1, 2, 4, 8, 16, 32");
  CHECK_ERROR(bad_input, planned(2, megatron + "parallel.tensor=2 model.ffn_width=1001"), "model.ffn_width = 1001",
              "1000 or 1002");
  CHECK_ERROR(bad_input, planned(2, "parallel.tensor=2 parallel.sequence_parallel=true data.sequence_length=17"),
              "data.sequence_length = 17", "may be false");
}

TEST_CASE("Suggested head counts suit the rest of the model", "[planner]") {
  const std::string model =
      medium + megatron + "model.width=1536 model.heads=12 model.kv_heads=6 model.ffn_width=4000 ";
  CHECK_NOTHROW(verify_all(planned(4, model + "parallel.tensor=4").compiled));
  CHECK_ERROR(bad_input, planned(8, model + "parallel.tensor=8"), "model.heads may be 24");
  CHECK_NOTHROW(planned(8, model + "parallel.tensor=8 model.heads=24"));
  CHECK_ERROR(bad_input, planned(5, model + "parallel.tensor=5"), "must be multiples of 5");
}

TEST_CASE("The solver takes a tensor axis that does not divide the heads, with a warning", "[planner]") {
  const PlannedModel model = planned(3, medium + "parallel.tensor=3");
  CHECK(model.warnings.size() == 1);
  CHECK_NOTHROW(verify_all(model.compiled));
}

TEST_CASE("With an open mesh, a refusal is about a real pipeline, and idle keys are named", "[planner]") {
  CHECK_ERROR(bad_input, planned(4, "parallel.schedule=chimera parallel.virtual_stages=2"),
              "cannot take 2 virtual stages");
  CHECK_ERROR(bad_input, planned(4, "parallel.stage_layers=10,11,11"), "has 3 number(s)",
              "parallel.pipeline can be 1, 2, 4");
  CHECK(planned(2, medium + "parallel.data=2 parallel.schedule=zb_v parallel.sequence_parallel=true").warnings.size() ==
        2);
  CHECK(planned(16, medium + "model.kv_heads=16 parallel.data=1").plan.mesh.tensor() <= 8);
  CHECK(planned(16, medium + "model.kv_heads=16 parallel.tensor=16").warnings.size() == 1);
}

TEST_CASE("A batch too long for the smallest microbatch takes a larger one", "[planner]") {
  const PlannedModel model =
      planned(1,
              "model.layers=2 model.width=64 model.heads=2 model.kv_heads=2 model.ffn_width=64 model.vocab_size=256 "
              "data.sequence_length=8 train.batch_size=600000 memory.device_budget=256MiB");
  CHECK(model.plan.microbatch_size > 100);
}

TEST_CASE("Llama-3 70B on 1,024 GPUs has a program for each pipeline rank, and they verify", "[planner]") {
  const PlannedModel model =
      planned(1024,
              "model.layers=80 model.width=8192 model.heads=64 model.ffn_width=28672 train.batch_size=512 "
              "parallel.tensor=8 parallel.pipeline=8 parallel.schedule=1f1b parallel.microbatch_size=1 "
              "parallel.sharding=megatron");
  CHECK(model.compiled.step().programs.size() == 8);
  CHECK(model.compiled.offload_bytes == 0);
  CHECK_NOTHROW(verify(model.compiled.step()));
}

TEST_CASE("A job rehearses only where libraries could change its plan", "[planner]") {
  const auto rehearses = [](DeviceKind kind, int ranks, const std::string& overrides, int64_t free = 16 * GiB) {
    Asked asked(ranks, overrides, mlp_deck(2, 64, 8));
    asked.request.resources.target.kind = kind;
    asked.request.resources.device_bytes = free;
    return worth_rehearsing(asked.request, plan_model(asked.request));
  };
  CHECK(!rehearses(DeviceKind::cpu, 2, ""));
  CHECK(rehearses(DeviceKind::cpu, 2, "memory.device_budget=1GiB"));
  CHECK(rehearses(DeviceKind::cpu, 2, "", 400 * MiB));
  CHECK(!rehearses(DeviceKind::cpu, 2, "memory.placement=static", 400 * MiB));
  CHECK(rehearses(DeviceKind::cuda, 1, ""));
  CHECK(!rehearses(DeviceKind::cuda, 1, "memory.placement=static"));
  CHECK(rehearses(DeviceKind::cuda, 2, "memory.placement=static"));
}
