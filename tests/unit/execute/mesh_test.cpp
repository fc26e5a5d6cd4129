#include <cmath>
#include <map>

#include "catch.hpp"
#include "checkpoint/fake_state.hpp"
#include "device/back_ends.hpp"
#include "lowering/setup.hpp"
#include "ops/communicating_ops.hpp"
#include "tessera/checkpoint/checkpoint_reader.hpp"
#include "tessera/execute/model_state.hpp"
#include "tessera/execute/ports.hpp"
#include "tessera/ops/ops.hpp"

// Whole steps on a mesh of three axes. tests/system/test_cpu.py runs them on 3 ranks, and on 8 as 2 x 2 x 2.
namespace tessera::test {
namespace {

constexpr int64_t batch_size = 24, positions = 24, hidden = 24;

Mesh mesh_of_job() {
  const int ranks = Job::world().size();
  return ranks == 8 ? Mesh(1, 2, 2).with({"third", 2}) : Mesh().with({"third", ranks});
}

// It has a halo exchange, a sum of two partial sums, an op's own all-reduce, and stored state.
Graph open_graph() {
  Graph graph(batch_size, "embedding");
  const auto matrix = [&](const std::string& name) {
    return graph.add_parameter(name, {{hidden, hidden}, DType::f32}, {{name, {hidden, hidden}, 0, 0.1}});
  };
  const auto linear = [&](const std::string& name, TensorId x) {
    return ops::linear(graph, name, x, matrix(name + ".weight"), ops::WeightOrder::out_in);
  };
  const TensorId x = ops::embedding(graph, "lookup", ops::token_feed(graph, positions, 1), matrix("table"));
  graph.begin_section("block");
  const TensorId up = linear("up", x);
  const TensorId left = linear("left", up), right = linear("right", roll(graph, "roll", up));
  const TensorId sum = ops::add(graph, "sum", left, right);
  const TensorId seen =
      graph.add_state("seen", {{positions, hidden}, DType::f32}, Piece{"seen", {positions, hidden}, 1});
  const TensorId y = add_total(graph, "total", sum, Summation::all_reduce, seen);
  graph.begin_section("head");
  ops::output_head(graph, "loss", y, matrix("head"), {hidden, MiB});
  return graph;
}

Setup setup_on(const Mesh& mesh, std::optional<uint64_t> seed) {
  return {.plan = {.mesh = mesh, .microbatch_size = batch_size / mesh.data(), .microbatches = 1, .chunk_bytes = KiB},
          .optimizer = {.kind = OptimizerKind::sgd, .momentum = 0.5},
          .strategy_seed = seed};
}

// On a mesh of one rank, each rank of the job runs the whole model.
struct MeshRun {
  explicit MeshRun(const Setup& setup)
      : mesh(setup.plan.mesh), model(setup.compile(open_graph())), rank(mesh.ranks() > 1 ? Job::world().rank() : 0) {
    verify_all(model);
    for (const auto& [name, job] : model.entry_points) executor.prepare(job.programs[0]);
    state.reset();
    state.initialise(1);
    sync_weights();
  }

  void sync_weights() { executor.run(model.entry_points.at(entry::sync_weights).programs[0]); }

  Batch batch_of(int64_t step) const {
    const Range own = share(batch_size, mesh.data(), mesh.position(only(data_axis), rank));
    std::vector<int32_t> tokens, targets;
    for (int64_t token = own.begin * positions; token < own.end * positions; ++token) {
      tokens.push_back(static_cast<int32_t>((token * token + step) % 23));
      targets.push_back(static_cast<int32_t>(token * 5 % 19));
    }
    return {{{"tokens", tokens}, {"targets", targets}, {sample_index_feed, std::vector<int32_t>(own.size())}}};
  }

  double train(int64_t step) {
    Batch batch = batch_of(step);
    ports.derivation()(batch);
    ports.stage(batch, {.step = step, .learning_rate = 0.5, .target_weight = 1.0F / (batch_size * positions)});
    executor.run_scrambled(model.step().programs[0], step);
    return ports.sums().at(loss_result);
  }

  Mesh mesh;
  CompiledModel model;
  int rank;
  std::unique_ptr<Device> device = open_cpu_device({.threads = 1}, Job::world());
  Executor executor{*device, Job::world(), model.step().communicators, model.device_bytes, model.host_bytes};
  ModelState state{model, mesh, rank, *device, executor};
  Ports ports{model, mesh, rank, executor};
};

void check_same_tensors(const std::filesystem::path& file, const ModelState& whole) {
  const CheckpointReader reader(file);
  for (size_t tensor = 0; tensor < whole.tensors().size(); ++tensor) {
    for (const std::string& slot : whole.slots()) {
      if (!whole.has(tensor, slot)) continue;
      CAPTURE(whole.tensors()[tensor].name, slot);
      std::vector<float> expected(element_count(whole.tensors()[tensor].shape));
      whole.read(tensor, slot, {0, std::ssize(expected)}, expected);
      double error = 0, size = 0;
      std::vector<float> stored(expected.size());
      reader.read(group_of(slot) + whole.tensors()[tensor].name, 0, stored);
      for (size_t index = 0; index < stored.size(); ++index) {
        error += std::pow(stored[index] - expected[index], 2);
        size += std::pow(expected[index], 2);
      }
      CHECK(std::sqrt(error / size) < 1e-5);
    }
  }
}

}  // namespace

TEST_CASE("Any strategies on three axes give one rank's steps, across a restart", "[execute][mesh][ranks]") {
  MeshRun whole(setup_on({}, std::nullopt));
  const std::vector<double> losses = {whole.train(1), whole.train(2), whole.train(3)};
  const SharedDirectory directory;
  for (uint64_t seed = 0; seed < 12; seed += 2) {
    CAPTURE(seed);
    MeshRun first(setup_on(mesh_of_job(), seed > 0 ? std::optional(seed) : std::nullopt));
    CHECK(std::abs(first.train(1) / losses[0] - 1) < 1e-5);
    first.state.check_replicas(Job::world());
    const auto saved = save_checkpoint(directory.path(), sample_header(seed + 1), first.state, {}, Job::world());
    MeshRun second(setup_on(mesh_of_job(), seed + 1));
    load_checkpoint(saved, Restore::everything, second.state, Job::world());
    second.sync_weights();
    for (const int step : {2, 3}) CHECK(std::abs(second.train(step) / losses[step - 1] - 1) < 1e-5);
    check_same_tensors(save_checkpoint(directory.path(), sample_header(seed + 2), second.state, {}, Job::world()),
                       whole.state);
  }
}

TEST_CASE("State starts at its stored value, and evaluation leaves it alone", "[execute]") {
  MeshRun run(setup_on({}, std::nullopt));
  const auto seen = [&] {
    std::vector<float> values(positions * hidden);
    run.state.read(run.state.tensors().size() - 1, weights_slot, {0, std::ssize(values)}, values);
    return values;
  };
  CHECK(seen() == std::vector<float>(positions * hidden, 1));
  run.train(1);
  const std::vector<float> trained = seen();
  CHECK(std::ranges::count(trained, 1) == 0);
  run.executor.run(run.model.entry_points.at(entry::evaluate).programs[0]);
  CHECK(seen() == trained);
}

TEST_CASE("State that two pipeline ranks would update is refused", "[execute]") {
  Setup setup = setup_on({2}, std::nullopt);
  setup.plan.schedule = "chimera";
  setup.plan.microbatches = 2;
  CHECK_ERROR(bad_input, setup.compile(open_graph()), "2 pipeline ranks would update block.seen");
}

TEST_CASE("A feed that the data lacks, or has in another size or type, is an error", "[execute]") {
  const MeshRun run(setup_on({}, std::nullopt));
  Batch batch = run.batch_of(1);
  CHECK_ERROR(failed, run.ports.stage(batch, {}), "the feed tokens.order, which its data lacks");
  run.ports.derivation()(batch);
  batch.feed<int32_t>("targets").pop_back();
  CHECK_ERROR(failed, run.ports.stage(batch, {}), "575 values", "targets", "reads 576");
  batch.feeds["targets"] = std::vector<float>(batch_size * positions);
  CHECK_ERROR(failed, run.ports.stage(batch, {}), "576 values of fp32");
}

TEST_CASE("Two partial sums share one reduction, and an extra axis splits only its own factors", "[sharding]") {
  Graph graph(4, "all");
  const auto weight = [&] { return graph.add_parameter("w", {{hidden, hidden}, DType::f32}, {}); };
  const auto linear = [&](TensorId x) { return ops::linear(graph, "linear", x, weight(), ops::WeightOrder::out_in); };
  const TensorId x = ops::embedding(graph, "lookup", ops::token_feed(graph, 4, 1), weight());
  const TensorId up = linear(ops::add(graph, "twice", x, x));
  const TensorId left = linear(up), right = linear(up);
  ops::add(graph, "sum", left, right);
  const Mesh mesh = Mesh(1, 2, 2).with({"context", 2, "s"});
  std::vector<std::string> names;
  for (const Strategy& strategy : megatron_strategies(graph, mesh, false)) names.push_back(strategy.name(mesh));
  CHECK(names == std::vector<std::string>{"b _ v", "b s _", "b s o", "b s i", "b s i", "b s +"});
  CHECK(strategies_of(graph, graph.nodes.back(), mesh).size() == 5 * 2 * 5 - 1);
}

}  // namespace tessera::test
