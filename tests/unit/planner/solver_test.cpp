#include <functional>
#include <random>

#include "catch.hpp"
#include "planner/cost/graph_prices.hpp"
#include "planner/parts.hpp"
#include "planner/plans.hpp"

using namespace tessera;
using namespace tessera::planner;
using namespace tessera::test;

namespace {

// Every choice's totals.
std::vector<CostGraph::Option> all_totals(const CostGraph& graph) {
  std::vector<CostGraph::Option> totals;
  CostGraph::Choice choice(graph.vertices.size());
  for (size_t carry = 0; carry < choice.size();) {
    totals.push_back(graph.total(choice));
    for (carry = 0; carry < choice.size() && ++choice[carry] == std::ssize(graph.vertices[carry]); ++carry)
      choice[carry] = 0;
  }
  return totals;
}

// Without a budget, with several that bind, and with one that nothing meets. Returns how many changed the answer.
int check_against_exhaustive_search(const CostGraph& graph) {
  const std::vector<CostGraph::Option> totals = all_totals(graph);
  const CostGraph::Option fastest = std::ranges::min(totals, {}, &CostGraph::Option::seconds);
  const double least = std::ranges::min(totals, {}, &CostGraph::Option::bytes).bytes, range = fastest.bytes - least;
  int binding = 0;
  for (const std::optional<double> budget : std::initializer_list<std::optional<double>>{
           std::nullopt, least + 0.5, least + 0.3 * range + 0.5, least + 0.8 * range + 0.5, least - 0.5}) {
    std::optional<double> expected;
    for (const auto& [seconds, bytes] : totals) {
      if (bytes <= budget.value_or(bytes)) expected = std::min(seconds, expected.value_or(seconds));
    }
    binding += expected > fastest.seconds ? 1 : 0;
    for (const auto solve : {solve_ilp, fastest_choice}) {
      const std::optional<CostGraph::Choice> choice = solve(graph, budget);
      REQUIRE(choice.has_value() == expected.has_value());
      if (!choice || !expected) continue;
      const auto [seconds, bytes] = graph.total(*choice);
      CHECK(std::abs(seconds - *expected) <= 1e-9 * *expected);
      CHECK(bytes <= budget.value_or(bytes));
    }
  }
  return binding;
}

CostGraph random_graph(std::mt19937& random) {
  const auto up_to = [&](size_t most) { return static_cast<int>(random() % most); };
  CostGraph graph;
  graph.vertices.resize(1 + up_to(6));
  for (auto& options : graph.vertices) {
    const bool weighs = up_to(3) > 0;
    for (int count = 1 + up_to(4); count > 0; --count)
      options.push_back({1e-6 * (1 + up_to(1000)), weighs ? 1e6 * up_to(100) : 7e6});
  }
  for (int count = up_to(3 * graph.vertices.size()); count > 0; --count) {
    const int first = up_to(graph.vertices.size()), second = up_to(graph.vertices.size());
    CostGraph::Table table(graph.vertices[first].size(), std::vector<double>(graph.vertices[second].size()));
    for (auto& row : table) std::ranges::generate(row, [&] { return 1e-6 * up_to(1000); });
    graph.connect(first, second, table);
  }
  return graph;
}

CostGraph costs_on(const Mesh& mesh, const Asked& asked) {
  Plan plan = base_plan(asked.request);
  plan.mesh = mesh;
  plan.microbatch_size = asked.settings.train.batch_size / mesh.data();
  const auto optimizer = make_optimizer(asked.settings.optimizer);
  return GraphPrices(graph_for(asked.request, plan), mesh, plan.target, plan.cluster, optimizer.get()).cost_graph(1, 1);
}

// The factors on which the linear ops are split, along whichever axis is wide.
std::string linear_splits(const PlannedModel& model) {
  std::string factors;
  for (size_t node = 0; node < model.plan.strategies.size(); ++node) {
    if (model.compiled.graph.nodes[node].op->type() == "linear")
      factors +=
          model.plan.strategies[node].factors[model.plan.mesh.tensor() > 1 ? model.plan.mesh.tensor_axis() : data_axis];
  }
  return factors;
}

}  // namespace

TEST_CASE("Edges add up, whichever way round they are given, and a loop goes to its vertex", "[solver]") {
  CostGraph graph;
  graph.vertices = {{{1, 10}, {2, 20}}, {{4, 1}, {8, 2}, {16, 3}}};
  graph.connect(0, 1, {{0, 100, 200}, {300, 400, 500}});
  graph.connect(1, 0, {{0, 1000}, {2000, 3000}, {4000, 5000}});
  graph.connect(0, 0, {{0, 9}, {9, 0.5}});
  CHECK(graph.total({1, 2}).seconds == 2 + 16 + 500 + 5000 + 0.5);
  CHECK(graph.total({0, 1}).seconds == 1 + 8 + 100 + 2000);
  CHECK(graph.total({1, 2}).bytes == 23);
}

TEST_CASE("The ILP equals exhaustive search on random graphs, with and without a budget", "[solver]") {
  std::mt19937 random(7);
  int binding = 0;
  for (int trial = 0; trial < 60; ++trial) {
    CAPTURE(trial);
    binding += check_against_exhaustive_search(random_graph(random));
  }
  CHECK(binding > 60);
}

TEST_CASE("The ILP equals exhaustive search on small models", "[solver]") {
  int binding = 0;
  for (const auto& [mesh, layers] :
       {std::pair(Mesh{1, 4, 1}, 3), std::pair(Mesh{1, 1, 2}, 3), std::pair(Mesh{1, 2, 2}, 1)}) {
    for (const int batch : {8, 8192}) {
      CAPTURE(mesh.data(), mesh.tensor(), batch);
      binding +=
          check_against_exhaustive_search(costs_on(mesh, Asked(mesh.ranks(), "", mlp_deck(layers, 1024, batch))));
    }
  }
  CHECK(binding > 0);
}

TEST_CASE("Identical blocks share their variables, and the cost graph prices them all", "[solver]") {
  const Mesh mesh{1, 2, 2};
  const auto costs_of = [&](int layers) {
    return costs_on(mesh, Asked(4, fmt::format("{} model.layers={}", medium, layers)));
  };
  const CostGraph two = costs_of(2), three = costs_of(3), twelve = costs_of(12);
  REQUIRE(twelve.vertices.size() == two.vertices.size());
  std::mt19937 random(3);
  CostGraph::Choice choice;
  for (const auto& options : two.vertices) choice.push_back(static_cast<int>(random() % options.size()));
  const double a_block = three.total(choice).seconds - two.total(choice).seconds;
  CHECK(a_block > 0);
  CHECK(std::abs((two.total(choice).seconds + 10 * a_block) / twelve.total(choice).seconds - 1) < 1e-9);
}

TEST_CASE("The solver splits a small model's large batch, and pairs a wide model's columns with rows", "[solver]") {
  for (const char* pins : {"", "parallel.data=4", "parallel.tensor=4"}) {
    CAPTURE(pins);
    CHECK(linear_splits(planned(4, pins, mlp_deck(4, 64, 1 << 18))) == "bbbb");
    const std::string pipeline = *pins == 0 ? "parallel.pipeline=1" : pins;
    CHECK(linear_splits(planned(4, pipeline, mlp_deck(4, 8192, 16))) == "oioi");
  }
}

TEST_CASE("The solver loses no more to megatron on the same mesh than a simpler plan may", "[solver]") {
  int faster = 0;
  for (const char* mesh :
       {"parallel.data=8", "parallel.data=2 parallel.tensor=4", "parallel.pipeline=2 parallel.tensor=2"}) {
    for (const char* work : {"train.batch_size=8 data.sequence_length=64", "train.batch_size=64",
                             "train.batch_size=16 memory.device_budget=3GiB"}) {
      const std::string keys = fmt::format("{} model.layers=4 {} {} parallel.sharding=", medium, mesh, work);
      CAPTURE(keys);
      const double solver = planned(8, keys + "solver").step_seconds,
                   megatron = planned(8, keys + "megatron").step_seconds;
      CHECK(solver <= 1.03 * megatron);
      for (const char* sequence : {"true", "false"})
        CHECK(solver <= 1.03 * planned(8, keys + "megatron parallel.sequence_parallel=" + sequence).step_seconds);
      faster += solver < 0.95 * megatron ? 1 : 0;
    }
  }
  CHECK(faster >= 2);
}
