#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "catch.hpp"
#include "device/back_ends.hpp"
#include "lowering/setup.hpp"
#include "tessera/analysis/simulator.hpp"
#include "tessera/execute/model_state.hpp"
#include "tessera/execute/ports.hpp"
#include "tessera/ops/ops.hpp"

using namespace tessera;
using namespace tessera::test;

namespace {

constexpr int64_t width = 8, sequence = 4;

// Each section's result goes to the next section and to the one after it, the embedding goes to the head, and the
// head shares its table.
Graph skipping_graph(int sections) {
  Graph graph(1, "embedding");
  const auto matrix = [&](const std::string& name) {
    return graph.add_parameter("w", {{width, width}, DType::f32}, {{name, {width, width}, 0, 0.2}});
  };
  const TensorId table = matrix("table");
  std::vector<TensorId> results(2, ops::embedding(graph, "lookup", ops::token_feed(graph, sequence, 1), table));
  for (int section = 1; section + 1 < sections; ++section) {
    graph.begin_section(fmt::format("block.{}", section));
    const TensorId mixed =
        ops::linear(graph, "mix", results.back(), matrix(graph.sections.back()), ops::WeightOrder::out_in);
    results.push_back(ops::add(graph, "skip", results[results.size() - 2],
                               ops::activation(graph, "gelu", mixed, ops::ActivationFunction::gelu_tanh)));
  }
  graph.begin_section("head");
  ops::output_head(graph, "loss", ops::add(graph, "long skip", results.front(), results.back()), table, {width, MiB});
  return graph;
}

Setup small_setup(const std::string& schedule, int ranks, int microbatches) {
  return {.plan = {.mesh = {ranks},
                   .microbatch_size = 1,
                   .microbatches = microbatches,
                   .chunk_bytes = KiB,
                   .schedule = schedule}};
}

StepTotals first_step(const Setup& setup) {
  const CompiledModel model = setup.compile(skipping_graph(7));
  verify_all(model);
  const std::unique_ptr<Device> device = open_cpu_device({}, Job::world());
  Executor executor(*device, Job::world(), {}, model.device_bytes, model.host_bytes);
  executor.prepare(model.step().programs[0]);
  ModelState state(model, setup.plan.mesh, 0, *device, executor);
  state.reset();
  state.initialise(1);
  const Ports ports(model, setup.plan.mesh, 0, executor);
  std::vector<int32_t> tokens, targets;
  for (int32_t token = 0; token < setup.plan.microbatches * sequence; ++token) {
    tokens.push_back(token % width);
    targets.push_back(token * 5 % 7);
  }
  Batch batch{
      {{"tokens", tokens}, {"targets", targets}, {sample_index_feed, std::vector<int32_t>(setup.plan.microbatches)}}};
  ports.derivation()(batch);
  ports.stage(batch, {.step = 1, .target_weight = 1});
  executor.run_scrambled(model.step().programs[0], 1);
  return {.gradient_squares = ports.gradient_squares(), .loss = ports.sums().at(loss_result)};
}

}  // namespace

TEST_CASE("Each schedule verifies on 1 to 8 pipeline ranks and 1 to 32 microbatches, or is refused", "[pipeline]") {
  for (const std::string& name : schedule_names()) {
    for (int ranks = 1; ranks <= 8; ++ranks) {
      for (int microbatches = 1; microbatches <= 32; ++microbatches) {
        CAPTURE(name, ranks, microbatches);
        const Setup setup = small_setup(name, ranks, microbatches);
        try {
          verify_all(setup.compile(skipping_graph(std::max(stage_count(setup.plan.schedule_request()), 3))));
        } catch (const Error& error) {
          CAPTURE(error.what());
          CHECK((error.status() == ExitStatus::bad_input && name != "1f1b" && name != "fill_drain"));
          CHECK_THROWS(make_schedule(setup.plan.schedule_request()));
        }
      }
    }
  }
}

TEST_CASE("Skip connections and shared weights give one stage's result across any cuts", "[pipeline]") {
  const StepTotals expected = first_step(small_setup("1f1b", 1, 3));
  REQUIRE(expected.gradient_squares > 1);
  for (int stages = 2; stages <= 7; ++stages) {
    CAPTURE(stages);
    Setup setup = small_setup(stages == 2 ? "zb_v" : "fill_drain", 1, 3);
    setup.plan.virtual_stages = stages;
    using enum Recomputation;
    if (stages % 2 == 0) setup.plan.recomputed = {{0, whole}, {1, joined}, {2, selective}, {3, whole}, {4, joined}};
    const StepTotals found = first_step(setup);
    CHECK(std::abs(found.loss / expected.loss - 1) < 1e-6);
    CHECK(std::abs(found.gradient_squares / expected.gradient_squares - 1) < 1e-5);
  }
}

TEST_CASE("A pipeline rank's programs hold its own layers alone, and 1F1B's memory does not grow with the microbatches",
          "[pipeline]") {
  Setup setup{llama3_8b};
  const int64_t all_state = setup.compile().entry_points.at(entry::sync_weights).programs[0].device_bytes;
  setup.plan.mesh.pipeline = 4;
  setup.plan.microbatches = 8;
  const CompiledModel model = setup.compile();
  int64_t shares = 0;
  for (const Program& program : model.entry_points.at(entry::sync_weights).programs) shares += program.device_bytes;
  CHECK(std::abs(shares - all_state) < 4 * MiB);

  setup.plan.microbatches = 32;
  CHECK(setup.compile().device_bytes < model.device_bytes + model.device_bytes / 100);
}

TEST_CASE("Recomputation keeps one tensor a block", "[pipeline]") {
  Setup setup{llama3_8b};
  for (int section = 0; section < setup.architecture.layers + 2; ++section)
    setup.plan.recomputed[section] = Recomputation::whole;
  const auto bytes_of_eight_samples = [&](int64_t layers) {
    setup.architecture.layers = layers;
    setup.plan.microbatch_size = 16;
    const int64_t more = setup.compile().device_bytes;
    setup.plan.microbatch_size = 8;
    return static_cast<double>(more - setup.compile().device_bytes);
  };
  const auto input = static_cast<double>(8 * setup.sequence * llama3_8b.width * size_of(DType::f32));
  CHECK(std::abs((bytes_of_eight_samples(32) - bytes_of_eight_samples(8)) / 24 / input - 1) < 0.2);
}

TEST_CASE("In simulation, messages overlap computation, and the schedules rank as in theory", "[pipeline]") {
  Setup setup{llama3_8b};
  setup.architecture.layers = 16;
  setup.architecture.vocab_size = 128;
  setup.plan.mesh.pipeline = 4;
  setup.plan.microbatches = 8;
  setup.plan.least_looped_microbatches = INT32_MAX;
  Cluster apart = setup.plan.cluster, instant = apart;
  apart.node_devices = 1;
  instant.within_node = {0, 1e18};
  std::vector<double> seconds;
  for (const char* name : {"zb_v", "zb_h1", "interleaved", "chimera", "1f1b", "fill_drain"}) {
    setup.plan.schedule = name;
    const CompiledModel model = setup.compile();
    const Simulation simulation = simulate(model.step(), apart);
    const BusySeconds& busy = simulation.of_rank(1).busy;
    seconds.push_back(simulate(model.step(), instant).step_seconds);
    CAPTURE(name, seconds.back(), busy.compute);
    // A middle pipeline rank has at least four messages a microbatch. Only those on the critical path may show: 6 in
    // fill-drain, 16 in 1F1B. Chimera's sum of its replicas follows the last backward pass.
    const double message =
        message_link(apart, true)
            .seconds(setup.plan.microbatch_size * setup.sequence * llama3_8b.width * size_of(DType::f32));
    const double shown = (simulation.step_seconds - seconds.back() - busy.collectives) / message;
    CHECK(shown < (setup.plan.schedule == "fill_drain" ? 8 : 24));
  }
  CAPTURE(seconds);
  CHECK(std::ranges::is_sorted(std::span(seconds).first(3)));
  CHECK(seconds[2] < std::min({seconds[3], seconds[4], seconds[5]}));
}

TEST_CASE("A cheap stage's results do not pile up in an evaluation", "[pipeline]") {
  for (const std::string& name : schedule_names()) {
    CAPTURE(name);
    Setup setup = small_setup(name, 2, 16);
    const bool doubled = stage_count(setup.plan.schedule_request()) == 4;
    setup.plan.stage_starts = doubled ? std::vector{0, 1, 2, 3} : std::vector{0, 1};
    const auto transient_bytes = [&] {
      const CompiledModel model = setup.compile(skipping_graph(9));
      return model.entry_points.at(entry::evaluate).programs[1].device_bytes -
             model.entry_points.at(entry::sync_weights).programs[1].device_bytes;
    };
    const int64_t few = transient_bytes();
    setup.plan.microbatches = 256;
    CHECK(transient_bytes() <= few + few / 4);
  }
}

TEST_CASE("Cuts balance pipeline ranks, not only stages", "[pipeline]") {
  const Graph graph = build_model({gpt2, 1, 1024, DType::bf16, 0.02, 0, 1, MiB});
  // The head costs about five blocks, and shares a pipeline rank with the first stage in a V.
  CHECK(balanced_cuts(graph, make_schedule({"zb_v", 4, 8})) == std::vector{0, 1, 3, 5, 7, 9, 11, 13});
  const std::vector<int> starts = balanced_cuts(graph, make_schedule({"interleaved", 4, 8}));
  CHECK((starts[4] - starts[3] == 1 && starts[7] == 13));
}
