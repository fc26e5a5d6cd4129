#include <algorithm>
#include <random>

#include "catch.hpp"
#include "lowering/setup.hpp"
#include "tessera/deck/deck.hpp"
#include "tessera/models/layers.hpp"

using namespace tessera;
using namespace tessera::test;

namespace {

constexpr int64_t channels = 6, side = 4;

Layer convolution() {
  return {.type = "conv2d",
          .attributes = {{"channels", channels},
                         {"kernel", Shape{3, 3}},
                         {"stride", Shape{1, 1}},
                         {"padding", Shape{1, 1}},
                         {"bias", true}}};
}

// Layers are named by their numbers. Each reads the one before it, beside any inputs that it has already.
Graph chain(std::vector<Layer> layers, LossKind loss, const Plan& plan, const std::vector<std::string>& freeze = {}) {
  for (size_t index = 0; index < layers.size(); ++index) {
    layers[index].name = std::to_string(index);
    layers[index].inputs.push_back(index == 0 ? "input" : layers[index - 1].name);
  }
  const Shape image = {channels, side, side};
  const Shape output = layers.back().type == "flatten" ? Shape{element_count(image)} : image;
  const Shape target = loss == LossKind::mse ? output : Shape(output.begin() + 1, output.end());
  // A deck fills in the layers' other keys.
  const std::string deck =
      network_as_deck({.family = Family::network, .norm_epsilon = 1e-5, .network = {layers, loss, image, target}});
  return build_model({.architecture = Deck::parse(deck, "chain.ini", {}, layer_kinds()).architecture({}, ""),
                      .samples = plan.microbatch_size * plan.mesh.data(),
                      .compute = plan.compute,
                      .freeze = freeze});
}

int count_messages(const JobProgram& job) {
  int messages = 0;
  for (const Program& program : job.programs) {
    for (const int index : indices_of<Exchange>(program)) {
      const auto& exchange = std::get<Exchange>(program.instructions[index].operation);
      messages += static_cast<int>(std::ranges::count(exchange.messages, true, &Message::send));
    }
  }
  return messages;
}

}  // namespace

TEST_CASE("A convolution sums its bias's gradient, even where its output is one pixel", "[lowering]") {
  const Setup setup{.plan = {.microbatch_size = 2, .microbatches = 1, .chunk_bytes = MiB}};
  Layer whole = convolution();
  whole.attributes["kernel"] = Shape{side, side};
  whole.attributes["padding"] = Shape{0, 0};
  const Layer enlarge{.type = "upsample", .attributes = {{"scale", side}}};
  const CompiledModel model = setup.compile(chain({whole, {.type = "gelu_tanh"}, enlarge}, LossKind::mse, setup.plan));
  int fused = 0;
  for (const Routine& routine : model.step().programs[0].routines) {
    for (const Kernel& kernel : routine.kernels) {
      const auto* weights = std::get_if<kernels::ConvolutionWeightGradient>(&kernel);
      fused += weights != nullptr && weights->dbias ? 1 : 0;
    }
  }
  CHECK(fused == 1);
}

TEST_CASE("Random networks with skips and frozen layers verify under any cuts, schedule and placement", "[lowering]") {
  std::mt19937 random(5);
  const auto below = [&](size_t count) { return static_cast<int>(random() % count); };
  for (int trial = 0; trial < 300; ++trial) {
    CAPTURE(trial);
    Setup setup{.optimizer = {.kind = OptimizerKind::adamw}, .strategy_seed = random()};
    Plan& plan = setup.plan;
    plan.compute = below(2) == 0 ? DType::f32 : DType::bf16;
    plan.schedule = schedule_names()[below(6)];
    plan.mesh = {plan.schedule == "chimera" ? 2 + 2 * below(2) : 1 + below(4), 1 + below(3), 1 + below(2)};
    plan.microbatches = 2 + below(4);
    plan.chunk_bytes = int64_t{1} << (8 + below(8));
    plan.placement = {below(2) == 0 ? "auto" : "static", below(3) / 2.0, below(3) / 2.0, below(3) / 2.0};
    plan.placement.device_bytes = int64_t{1} << (12 + below(10));

    const int stages = stage_count(plan.schedule_request());
    std::vector<Layer> layers(stages + below(4));
    std::vector<std::string> freeze;
    for (int index = 0; index < std::ssize(layers); ++index) {
      const int earlier = below(index + 1) - 1;
      const std::vector<Layer> kinds = {convolution(),
                                        {.type = "group_norm", .attributes = {{"groups", 2}}},
                                        {.type = "relu", .attributes = {{"inplace", true}}},
                                        {.type = "dropout", .attributes = {{"rate", 0.5}}},
                                        {.type = "add", .inputs = {earlier < 0 ? "input" : std::to_string(earlier)}}};
      const int kind = below(kinds.size());
      layers[index] = kinds[kind];
      if (kind < 2 && below(2) == 0)
        freeze.push_back(fmt::format("{}.{}", index, std::array{"*", "weight", "bias"}[below(3)]));
    }
    layers.push_back(convolution());
    layers.insert(layers.end(), below(3), {.type = "flatten"});
    const Graph graph = chain(layers, below(2) == 0 ? LossKind::mse : LossKind::cross_entropy, plan, freeze);

    std::set<int> starts = {0};
    while (std::ssize(starts) < stages) starts.insert(below(graph.sections.size()));
    plan.stage_starts = {starts.begin(), starts.end()};
    for (int section = 0; section < std::ssize(graph.sections); ++section) {
      if (below(4) > 0) plan.recomputed[section] = static_cast<Recomputation>(below(3));
    }
    CHECK_NOTHROW(verify_all(setup.compile(graph)));
    setup.training = false;
    CHECK_NOTHROW(verify(setup.compile(graph).entry_points.at(entry::evaluate)));
  }
}

TEST_CASE("Frozen stages have no backward pass, and only the stages that read samples get them", "[lowering]") {
  Setup setup{
      .plan = {.mesh = {3}, .microbatch_size = 2, .microbatches = 4, .chunk_bytes = MiB, .stage_starts = {0, 2, 3}}};
  const std::vector layers(3, convolution());
  const CompiledModel trained = setup.compile(chain(layers, LossKind::mse, setup.plan));
  const CompiledModel frozen = setup.compile(chain(layers, LossKind::mse, setup.plan, {"0.*", "1.*"}));
  CHECK(count_messages(trained.step()) == 16);
  CHECK(count_messages(frozen.step()) == 8);
  for (int rank = 0; rank < 3; ++rank) {
    const std::vector<Work>& work = frozen.step().programs[rank].work;
    CHECK((std::ranges::count(work, Pass::forward, &Work::pass) == std::ssize(work)) == (rank < 2));
    const auto holds = [&](const char* feed) {
      return bool(frozen.states[rank].ports[frozen.ports.places.at(frozen.graph.feed(feed)).buffer]);
    };
    CHECK(holds("inputs") == (rank == 0));
    CHECK(holds("target_values") == (rank == 2));
  }
  CHECK(frozen.offload_bytes == 0);
}

TEST_CASE("A frozen weight takes two bytes of the device in bf16, and four in fp32", "[lowering]") {
  for (const DType type : {DType::bf16, DType::f32}) {
    Setup setup{.optimizer = {.kind = OptimizerKind::adamw}};
    setup.plan.compute = type;
    const Graph graph = build_model({.architecture = llama3_8b,
                                     .samples = 4,
                                     .sequence = 8,
                                     .compute = type,
                                     .logit_bytes = MiB,
                                     .freeze = {"*.layers.*", "*embed*", "lm_head*"}});
    const CompiledModel model = setup.compile(graph);
    const double bytes = static_cast<double>(model.device_bytes) / static_cast<double>(graph.parameter_count());
    CHECK(std::abs(bytes - static_cast<double>(size_of(type))) < 0.2);
    CHECK(model.offload_bytes == 0);
  }
}
