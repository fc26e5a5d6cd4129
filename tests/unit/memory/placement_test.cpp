#include "tessera/memory/placement.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <random>

#include "catch.hpp"
#include "lowering/setup.hpp"

using namespace tessera;
using namespace tessera::test;

namespace {

constexpr int chunks = 6;
constexpr int64_t chunk_bytes = 1024;

// Two chunks a point, beside activations that leave room for two to five.
AccessTrace random_demand(std::mt19937& random) {
  AccessTrace trace{std::vector<ChunkBytes>(chunks, {.weights = chunk_bytes})};
  for (int now = 0; now < 14; ++now) {
    const auto first = static_cast<int>(random() % chunks);
    trace.points.push_back(
        {.visit = now, .weights = {first}, .other_bytes = static_cast<int64_t>(random() % 3) * chunk_bytes});
    if (random() % 3 == 0) trace.points.back().weights.push_back((first + 1) % chunks);
  }
  return trace;
}

// Over every set of chunks that could be present at every point.
int fewest_fetches(const AccessTrace& trace, int64_t limit) {
  std::map<unsigned, int> cheapest = {{0, 0}};
  for (const ProgramPoint& point : trace.points) {
    unsigned needed = 0;
    for (const int chunk : point.weights) needed |= 1U << chunk;
    for (const auto& [before, fetches] : std::exchange(cheapest, {})) {
      for (unsigned present = needed; present < 1U << chunks; present = (present + 1) | needed) {
        if (std::popcount(present) * chunk_bytes + point.other_bytes > limit) continue;
        int& best = cheapest.try_emplace(present, INT32_MAX).first->second;
        best = std::min(best, fetches + std::popcount(present & ~before));
      }
    }
  }
  return std::ranges::min_element(cheapest, {}, [](const auto& entry) { return entry.second; })->second;
}

const std::vector<ChunkPlacement> on_host(chunks, {WeightPlacement::host_shard, Pool::host, KeepFor::while_room});

}  // namespace

TEST_CASE("With equal chunks, no choice of evictions fetches fewer", "[placement]") {
  std::mt19937 random(3);
  for (int trial = 0; trial < 100; ++trial) {
    const AccessTrace trace = random_demand(random);
    const int64_t limit = (4 + trial % 2) * chunk_bytes;
    const Residencies found = plan_residencies(trace, on_host, {.max_prefetch = 0, .device_bytes = limit});
    CHECK(std::ssize(found.residencies) == fewest_fetches(trace, limit));
    CHECK(found.peak_bytes <= limit);
  }
}

TEST_CASE("Prefetches keep to the budget and to their number", "[placement]") {
  std::mt19937 random(4);
  int most_ahead = 0;
  for (int trial = 0; trial < 100; ++trial) {
    const AccessTrace trace = random_demand(random);
    const PlacementOptions options = {.max_prefetch = 1 + trial % 2, .device_bytes = 5 * chunk_bytes};
    const std::vector<Residency> residencies = plan_residencies(trace, on_host, options).residencies;
    for (int now = 0; now < std::ssize(trace.points); ++now) {
      const auto present = std::ranges::count_if(
          residencies, [&](const Residency& residency) { return residency.from <= now && now <= residency.until; });
      const auto ahead = std::ranges::count_if(
          residencies, [&](const Residency& residency) { return residency.from <= now && now < residency.first_use; });
      REQUIRE(present * chunk_bytes + trace.points[now].other_bytes <= options.device_bytes);
      REQUIRE(ahead <= options.max_prefetch);
      most_ahead = std::max(most_ahead, static_cast<int>(ahead));
    }
  }
  CHECK(most_ahead == 2);
}

TEST_CASE("Each fraction yields its share of bytes to within one chunk", "[placement]") {
  Setup setup;
  setup.architecture.vocab_size = 1000;
  setup.plan.mesh.axes.front().size = 2;
  setup.plan.microbatches = 1;
  setup.plan.chunk_bytes = 8 * MiB;
  // Counted on the buffers, whose names end in their part.
  const auto bytes_of = [](const CompiledModel& model, const std::function<bool(const Buffer&)>& counts) {
    double bytes = 0;
    for (const Buffer& buffer : model.states[0].buffers)
      bytes += counts(buffer) ? static_cast<double>(buffer.bytes) : 0;
    return bytes;
  };
  const auto gathered = [](const Buffer& buffer) {
    return buffer.name.starts_with("chunk.") && std::isdigit(buffer.name.back()) != 0;
  };
  const auto host_moment = [](const Buffer& buffer) {
    return buffer.pool == Pool::host && buffer.name.ends_with("first_moment");
  };
  const auto host_shard = [](const Buffer& buffer) {
    return buffer.pool == Pool::host && buffer.name.ends_with("shard");
  };
  const double weights = bytes_of(setup.compile(), gathered);
  const auto parameters = static_cast<double>(setup.compile().graph.parameter_count());
  for (const double fraction : {0.0, 0.1, 0.25, 0.5, 0.9, 1.0}) {
    CAPTURE(fraction);
    setup.plan.placement = {"static", fraction, 0, 0};
    CHECK(std::abs(bytes_of(setup.compile(), gathered) - (1 - fraction) * weights) <= 8 * MiB);
    setup.plan.placement = {"static", 1, fraction, 0};
    CHECK(std::abs(bytes_of(setup.compile(), host_moment) - fraction * parameters * 4 / 2) <= 8 * MiB);
    setup.plan.placement = {"static", 1, 1, fraction};
    CHECK(std::abs(bytes_of(setup.compile(), host_shard) - fraction * weights / 2) <= 4 * MiB);
  }
}

TEST_CASE("Gradients are reduced once a step or once a microbatch, and clean weights never go back", "[placement]") {
  Setup setup{llama3_8b};
  setup.architecture.layers = 8;
  setup.plan.mesh.axes.front().size = 4;
  setup.plan.microbatches = 3;
  const auto traffic = [&] {
    const CompiledModel model = setup.compile();
    const Program& step = model.step().programs[0];
    int64_t reduced = 0;
    for (const int index : indices_of<Collective>(step)) {
      const auto& collective = std::get<Collective>(step.instructions[index].operation);
      reduced += collective.kind == CollectiveKind::reduce_scatter ? 4 * collective.count : 0;
    }
    for (const int index : indices_of<Copy>(step)) {
      const Buffer& to = step.buffers[std::get<Copy>(step.instructions[index].operation).to.slot];
      CHECK((to.pool == Pool::device || to.name.ends_with("gradient.sum") || to.name == "host totals"));
    }
    return std::pair(reduced / model.graph.parameter_count(), model.device_bytes);
  };
  const auto zero1 = traffic();
  setup.plan.placement.reduce_gradients = ReduceGradients::microbatch;
  const auto zero2 = traffic();
  setup.plan.placement = {"static", 1, 1, 1};
  const auto offloaded = traffic();
  CHECK((zero1.first == 1 && zero2.first == 3 && offloaded.first == 3));
  CHECK((zero1.second > zero2.second && zero2.second > offloaded.second));
}

TEST_CASE("Repeated blocks share one chunk layout, at the size that wastes least", "[placement]") {
  std::vector<ParameterShard> parameters;
  for (int section = 0; section < 12; ++section) {
    for (const int64_t elements : {3072, 1024, 2048}) parameters.push_back({{}, elements, section});
  }
  const int64_t block = 6144 * size_of(DType::f32);
  const int64_t size = least_wasteful_chunk_bytes(parameters, block * 8 / 3);
  CHECK(size == 2 * block);
  const ChunkLayout layout = pack_chunks(parameters, block * 8 / 3);
  CHECK(layout.chunks.size() == 6);
  for (size_t index = 6; index < parameters.size(); ++index)
    CHECK(layout.places[index].first == layout.places[index - 6].first);
}

TEST_CASE("An unknown policy is refused with the known ones", "[placement]") {
  CHECK_ERROR(bad_input, placement_policy("gemini"), "gemini", "auto, static");
}
