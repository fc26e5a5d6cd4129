#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <set>
#include <utility>

#include "catch.hpp"
#include "execute/stream_order.hpp"
#include "lowering/setup.hpp"
#include "tessera/analysis/verifier.hpp"
#include "tessera/core/units.hpp"
#include "tessera/lowering/lower.hpp"
#include "tessera/models/model.hpp"

using namespace tessera;
using namespace tessera::test;

namespace {

int64_t transient_bytes(const CompiledModel& model) {
  const Program& step = model.step().programs[0];
  return step.device_bytes - model.entry_points.at(entry::sync_weights).programs[0].device_bytes;
}

}  // namespace

TEST_CASE("The models have their published sizes, and cost six operations a weight and token", "[lowering]") {
  const Graph small = build_model({gpt2, 1, 1024, DType::f32, 0.02, 0, 1, MiB});
  CHECK(small.parameter_count() == 124439808);
  CHECK(build_model({llama3_8b, 1, 8, DType::f32, 0.02, 0, 1, MiB}).parameter_count() == 8030261248);

  const double products = 6 * (12 * 12 * 768.0 * 768 + 50257 * 768.0) + 6 * 12 * 768.0 * 1024;
  CHECK(std::abs((small.cost().forward + small.cost().backward) / 1024 / products - 1) < 0.005);
}

TEST_CASE("Random small configurations lower to programs that verify", "[lowering]") {
  std::mt19937 random(11);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int trial = 0; trial < 120; ++trial) {
    CAPTURE(trial);
    Setup setup{.sequence = up_to(200), .dropout = 0.1 * (up_to(2) - 1)};
    Architecture& sizes = setup.architecture;
    sizes = {up_to(2) == 1 ? Family::gpt2 : Family::llama, up_to(4), 24, 4, 4, 6, up_to(50), up_to(300), 200};
    sizes.tie_embeddings = up_to(2) == 1;
    sizes.rope_theta = 100;
    if (sizes.family == Family::llama) {
      sizes.kv_heads = up_to(2);
      sizes.qkv_bias = up_to(2) == 1;
    }
    setup.plan = {{up_to(2) == 1 ? DeviceKind::cpu : DeviceKind::cuda, up_to(3)},
                  up_to(2) == 1 ? DType::f32 : DType::bf16,
                  {1, up_to(5)},
                  up_to(3),
                  up_to(3),
                  int64_t{1} << up_to(18)};
    setup.optimizer = {.kind = up_to(2) == 1 ? OptimizerKind::adamw : OptimizerKind::sgd, .momentum = up_to(2) - 1.0};
    Plan& plan = setup.plan;
    plan.mesh.pipeline = up_to(3);
    plan.mesh.axes.back().size = up_to(3);
    plan.schedule = schedule_names()[up_to(6) - 1];
    if (plan.schedule == "chimera") plan.mesh.pipeline = 2;
    plan.microbatches = usable_microbatches(plan.schedule_request());
    sizes.layers += stage_count(plan.schedule_request());
    for (int section = 0, every = static_cast<int>(up_to(3)) - 1; every > 0 && section < 16; section += every)
      plan.recomputed[section] = static_cast<Recomputation>(up_to(3) - 1);
    const auto fraction = [&] { return (up_to(3) - 1) / 2.0; };
    plan.placement = {up_to(2) == 1 ? "auto" : "static",
                      fraction(),
                      fraction(),
                      fraction(),
                      up_to(2) == 1,
                      static_cast<ReduceGradients>(up_to(3) - 1),
                      up_to(4) - 1,
                      int64_t{1} << (15 + up_to(10))};
    setup.strategy_seed = random();
    plan.tensor_chunks = 1 + trial % 3;
    const bool llama = sizes.family == Family::llama;
    for (const char* pattern : {"*.0.*", "*mlp*", llama ? "*embed*" : "*wte*", llama ? "*norm*" : "*ln_*.weight"}) {
      if (up_to(3) == 1) setup.freeze.emplace_back(pattern);
    }
    CHECK_NOTHROW(verify_all(setup.compile()));
  }
}

TEST_CASE("A step of Llama-3 8B on 1,024 GPUs is built and verified in one process", "[lowering]") {
  Setup setup{llama3_8b, 2048};
  setup.plan.mesh.axes.front().size = 1024;
  const CompiledModel model = setup.compile();
  CHECK(model.step().programs.size() == 1);
  CHECK_NOTHROW(verify(model.step()));
}

TEST_CASE("Blocks share their routines, with biases, residuals and conversions fused away", "[lowering]") {
  // The first block has no residual to add on entry. Otherwise: embedding, block and head, forward and backward.
  CHECK(Setup{.dropout = 0.1}.compile().step().programs[0].routines.size() == 8);
  // Without dropout, each block adds its own residual, but the first sums no bias gradient for one before it.
  CHECK(Setup{}.compile().step().programs[0].routines.size() == 7);

  const CompiledModel model = Setup{}.compile();
  std::map<std::string_view, int> launches;
  const Program& step = model.step().programs[0];
  for (const int index : indices_of<Call>(step)) {
    const auto& call = std::get<Call>(step.instructions[index].operation);
    if (call.performs.front().section != 2 || call.performs.front().microbatch != 0) continue;
    for (const Kernel& kernel : step.routines[call.routine].kernels) ++launches[name_of(kernel)];
  }
  CHECK(launches == std::map<std::string_view, int>{{"attention", 1},
                                                    {"attention_backward", 1},
                                                    {"channel_sum", 2},
                                                    {"fused_matmul", 4},
                                                    {"matmul", 8},
                                                    {"norm", 2},
                                                    {"norm_backward", 2}});
}

TEST_CASE("A GPU's products take SwiGLU as their epilogue, and the norm of heads takes RoPE", "[lowering]") {
  Setup setup{llama3_8b};
  setup.architecture.layers = 2;
  setup.architecture.qk_norm = true;
  const auto names = [&] {
    std::set<std::string_view> all;
    const CompiledModel model = setup.compile();
    for (const Routine& routine : model.step().programs[0].routines) {
      for (const Kernel& kernel : routine.kernels) all.insert(name_of(kernel));
    }
    return all;
  };
  const std::set<std::string_view> on_gpu = names();
  for (const char* gone : {"swiglu", "swiglu_backward", "rope", "add"}) CHECK(!on_gpu.contains(gone));
  CHECK(on_gpu.contains("fused_matmul"));
  setup.plan.target.kind = DeviceKind::cpu;
  CHECK(!names().contains("fused_matmul"));
  CHECK(!names().contains("rope"));
}

TEST_CASE("Memory grows with neither the microbatch count, the score matrix nor the batch's logits", "[lowering]") {
  Setup setup{llama3_8b};
  setup.architecture.layers = 1;
  setup.architecture.width = 256;
  setup.plan.target.kind = DeviceKind::cpu;
  setup.plan.microbatch_size = 16;
  const int64_t base = transient_bytes(setup.compile());
  CHECK(base < 16 * setup.sequence * llama3_8b.vocab_size * size_of(DType::bf16));

  setup.plan.microbatches = 16;
  CHECK(transient_bytes(setup.compile()) == base);

  setup.plan.microbatch_size = 1;
  setup.sequence *= 16;
  CHECK(transient_bytes(setup.compile()) < base + base / 50);
}

TEST_CASE("Data ranks reduce each gradient once, beside the backward pass, and hold a share of the state",
          "[lowering]") {
  Setup setup;
  const CompiledModel alone = setup.compile();
  CHECK(indices_of<Collective>(alone.step().programs[0]).empty());

  setup.plan.mesh.axes.front().size = 4;
  const CompiledModel model = setup.compile();
  const Program& step = model.step().programs[0];
  std::map<CollectiveKind, int64_t> elements;
  for (const int index : indices_of<Collective>(step)) {
    const auto& collective = std::get<Collective>(step.instructions[index].operation);
    elements[collective.kind] += collective.count;
  }
  const int64_t parameters = model.graph.parameter_count();
  CHECK(elements[CollectiveKind::all_reduce] == sizeof(StepTotals) / sizeof(double));
  CHECK(elements[CollectiveKind::reduce_scatter] == elements[CollectiveKind::all_gather]);
  CHECK(4 * elements[CollectiveKind::reduce_scatter] / (parameters / 1000) == 1000);

  const std::vector<int> calls = indices_of<Call>(step);
  const auto is_reduction = [&](int index) {
    return std::get<Collective>(step.instructions[index].operation).kind == CollectiveKind::reduce_scatter;
  };
  const std::vector<int> collectives = indices_of<Collective>(step);
  CHECK(*std::ranges::find_if(collectives, is_reduction) < calls[calls.size() - 8]);
  // Only the first forward pass waits, for each chunk of weights as it comes to it.
  for (const int index : indices_of<Wait>(step)) {
    const bool among_calls = index > calls[model.graph.sections.size() - 1] && index < calls.back();
    CHECK(!(among_calls && step.instructions[index].stream == compute_stream));
  }

  // Whole bf16 weights, and a quarter of: those weights, the fp32 master and two moments.
  const auto state_bytes = static_cast<double>(model.entry_points.at(entry::sync_weights).programs[0].device_bytes);
  CHECK(std::abs(state_bytes / static_cast<double>(parameters) - (2 + 14.0 / 4)) < 0.05);
}

TEST_CASE("Random legal orders differ, and keep each stream's order and each wait after its record", "[lowering]") {
  Setup setup;
  setup.plan.mesh.axes.front().size = 2;
  setup.plan.placement = {"static", 1, 1, 1};
  const CompiledModel model = setup.compile();
  const Program& step = model.step().programs[0];
  std::set<std::vector<int>> orders;
  for (uint64_t seed = 0; seed < 5; ++seed) {
    const std::vector<int> order = random_legal_order(step, seed);
    REQUIRE(order.size() == step.instructions.size());
    std::map<Stream, int> next;
    std::set<int> recorded;
    for (const int index : order) {
      const Instruction& instruction = step.instructions[index];
      REQUIRE(index >= std::exchange(next[instruction.stream], index + 1));
      if (const auto* record = std::get_if<Record>(&instruction.operation)) recorded.insert(record->event);
      if (const auto* wait = std::get_if<Wait>(&instruction.operation)) REQUIRE(recorded.contains(wait->event));
    }
    orders.insert(order);
  }
  CHECK(orders.size() == 5);
}
