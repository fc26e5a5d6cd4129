#include "tessera/pipeline/stages.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>

#include "catch.hpp"
#include "tessera/core/units.hpp"
#include "tessera/models/model.hpp"
#include "tessera/ops/ops.hpp"

using namespace tessera;

namespace {

using Starts = std::vector<int>;
using Ids = std::vector<TensorId>;
using Names = std::vector<std::string>;

Graph gpt2() {
  return build_model({{Family::gpt2, 12, 768, 12, 12, 64, 3072, 50257, 1024, false, true, 0, 1e-5},
                      1,
                      1024,
                      DType::f32,
                      0.02,
                      0,
                      1,
                      MiB});
}

Graph llama() {
  return build_model(
      {{Family::llama, 4, 32, 4, 2, 8, 64, 100, 16, false, false, 1e4, 1e-5}, 1, 16, DType::f32, 0.02, 0, 1, MiB});
}

Names names(const Graph& graph, const Ids& ids) {
  Names found;
  for (const TensorId id : ids) found.push_back(graph.full_name(id));
  return found;
}

// The dearest stage, and the sum of squares.
std::pair<double, double> unevenness(const std::vector<double>& costs, Starts starts) {
  starts.push_back(static_cast<int>(costs.size()));
  std::pair<double, double> result;
  for (size_t stage = 0; stage + 1 < starts.size(); ++stage) {
    const double cost = std::accumulate(costs.begin() + starts[stage], costs.begin() + starts[stage + 1], 0.0);
    result = {std::max(result.first, cost), result.second + cost * cost};
  }
  return result;
}

std::pair<double, double> least_unevenness(const std::vector<double>& costs, int stages) {
  std::vector<std::pair<double, double>> all;
  for (unsigned cuts = 1; cuts < 1U << costs.size(); cuts += 2) {
    if (std::popcount(cuts) != stages) continue;
    Starts starts;
    for (int section = 0; section < std::ssize(costs); ++section) {
      if (cuts >> section & 1) starts.push_back(section);
    }
    all.push_back(unevenness(costs, starts));
  }
  return std::ranges::min(all);
}

}  // namespace

TEST_CASE("GPT-2's stages pass the residual stream on, and share the tied table", "[pipeline]") {
  const Graph graph = gpt2();
  const auto [stages, shared] = stage_policy(graph, Starts{0, 5, 13});
  REQUIRE(stages.size() == 3);
  CHECK(
      (stages[0].sections == Range{0, 5} && stages[1].sections == Range{5, 13} && stages[2].sections == Range{13, 14}));
  CHECK((stages[0].inputs.empty() && stages[2].outputs.empty()));
  CHECK(names(graph, stages[0].outputs) == Names{"block.3.ffn.residual"});
  CHECK((stages[1].inputs == stages[0].outputs && stages[2].inputs == stages[1].outputs));
  CHECK(stages[0].parameters.size() == 2 + 4 * 12);
  CHECK(stages[1].parameters.size() == 8 * 12);
  CHECK(names(graph, stages[2].parameters) == Names{"embedding.table", "head.norm.gain", "head.norm.bias"});
  REQUIRE(shared.size() == 1);
  CHECK(graph.full_name(shared[0].tensor) == "embedding.table");
  CHECK(shared[0].stages == std::vector{0, 2});

  const Stages whole = stage_policy(graph, Starts{0});
  CHECK(whole.shared.empty());
  CHECK(whole.stages.at(0).parameters.size() == graph.parameters.size());
}

TEST_CASE("Llama's rotary table goes to the stages with blocks, and each parameter to one", "[pipeline]") {
  const Graph graph = llama();
  const auto [stages, shared] = stage_policy(graph, Starts{0, 1, 3, 5});
  const Ids table = {graph.constants.at(0).tensor};
  CHECK((stages[0].buffers.empty() && stages[1].buffers == table && stages[2].buffers == table &&
         stages[3].buffers.empty()));
  CHECK(shared.empty());
  Ids held, all;
  for (const Stage& stage : stages) held.insert(held.end(), stage.parameters.begin(), stage.parameters.end());
  for (const Parameter& parameter : graph.parameters) all.push_back(parameter.tensor);
  CHECK(held == all);
}

TEST_CASE("Several tensors may cross a cut, and one may skip a stage", "[pipeline]") {
  Graph graph(1, "first");
  const TensorId table = graph.add_parameter("table", {{8, 8}, DType::f32}, {});
  const TensorId skip = ops::embedding(graph, "skip", ops::token_feed(graph, 4, 1), table);
  const TensorId left =
      ops::activation(graph, "left", ops::activation(graph, "inner", skip, ops::ActivationFunction::gelu_tanh),
                      ops::ActivationFunction::gelu_tanh);
  const TensorId right = ops::activation(graph, "right", skip, ops::ActivationFunction::gelu_tanh);
  graph.begin_section("second");
  const TensorId sum = ops::add(graph, "sum", left, right);
  const TensorId mixed = ops::linear(graph, "mixed", sum, table, ops::WeightOrder::out_in);
  graph.begin_section("third");
  const TensorId joined = ops::add(graph, "joined", ops::add(graph, "skipped", mixed, skip), right);
  ops::output_head(graph, "loss", joined, table, {8, MiB});

  const auto [stages, shared] = stage_policy(graph, Starts{0, 1, 2});
  CHECK(stages[0].outputs == Ids{skip, left, right});
  CHECK(stages[1].inputs == Ids{left, right});
  CHECK(stages[1].outputs == Ids{mixed});
  CHECK(stages[2].inputs == Ids{skip, right, mixed});
  CHECK(shared.at(0).stages == std::vector{0, 1, 2});
  CHECK(stage_policy(graph, Starts{0, 2}).stages[0].outputs == Ids{skip, right, mixed});

  for (const Starts& starts : {Starts{}, Starts{1, 2}, Starts{0, 1, 1}, Starts{0, 3}}) {
    CHECK_ERROR(failed, stage_policy(graph, starts), "3 sections");
  }
}

TEST_CASE("Balanced cuts are as good as the best of all cuts", "[pipeline]") {
  std::mt19937 random(5);
  for (int trial = 0; trial < 300; ++trial) {
    // Few distinct costs give many ties, and some sections are free or dominant.
    std::vector<double> costs(1 + trial % 11);
    for (double& cost : costs)
      cost = static_cast<double>(random() % (trial % 2 == 0 ? 3 : 50) * (random() % 8 == 0 ? 20 : 1));
    for (int stages = 1; stages <= std::ssize(costs); ++stages) {
      CAPTURE(costs, stages);
      const Starts starts = balanced_cuts(costs, stages);
      REQUIRE((std::ssize(starts) == stages && starts.front() == 0 && starts.back() < std::ssize(costs)));
      REQUIRE(std::ranges::adjacent_find(starts, std::greater_equal()) == starts.end());
      CHECK(unevenness(costs, starts) == least_unevenness(costs, stages));
    }
  }
}

TEST_CASE("Balanced cuts count the embedding and the head", "[pipeline]") {
  // GPT-2's head costs as much as 4.9 blocks, and its embedding next to nothing.
  CHECK(balanced_cuts(gpt2(), make_schedule({"1f1b", 2})) == Starts{0, 9});
  CHECK(balanced_cuts(gpt2(), make_schedule({"1f1b", 4})) == Starts{0, 5, 9, 13});
  CHECK(balanced_cuts(llama(), make_schedule({"1f1b", 6})) == Starts{0, 1, 2, 3, 4, 5});
  CHECK_ERROR(bad_input, balanced_cuts(llama(), make_schedule({"1f1b", 7})), "6 sections", "7 stages",
              "at most 6 stages");
}

TEST_CASE("A dominant section leaves the other stages even, at any depth", "[pipeline]") {
  std::vector<double> costs(4097, 0.1);
  costs.back() = 1000;
  Starts every_fourth(1025);
  std::ranges::generate(every_fourth, [next = -4]() mutable { return next += 4; });
  CHECK(balanced_cuts(costs, 1025) == every_fourth);
}

TEST_CASE("Layer counts give the cuts, or are refused", "[pipeline]") {
  const Graph graph = llama();
  const auto cuts = [&](const std::vector<int64_t>& layers, int stages) {
    return cuts_from_layers(std::ssize(graph.sections), layers, stages);
  };
  CHECK(cuts({4}, 1) == Starts{0});
  CHECK(cuts({1, 2, 1}, 3) == Starts{0, 2, 4});
  CHECK(cuts({0, 4, 0}, 3) == Starts{0, 1, 5});
  CHECK_ERROR(bad_input, cuts({2, 2}, 4), "parallel.stage_layers", "2 counts", "4 stages");
  CHECK_ERROR(bad_input, cuts({2, 3}, 2), "adds up to 5", "4 layers");
  CHECK_ERROR(bad_input, cuts({2, 0, 2}, 3), "stage 1", "at least 1");
}
