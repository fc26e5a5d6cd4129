#include <fmt/ranges.h>

#include <cstdlib>

#include "catch.hpp"
#include "lowering/setup.hpp"
#include "planner/random_jobs.hpp"

using namespace tessera;
using namespace tessera::test;

namespace {

int random_divisor(RandomJob& job, int number, int most) {
  std::vector<int> divisors;
  for (int divisor = 1; divisor <= std::min(number, most); ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return divisors[job.below(static_cast<int>(divisors.size()))];
}

// The automatic plan's own stages, with one layer moved.
std::string nearby_stages(RandomJob& job, const Plan& plan) {
  std::vector<int> layers;
  for (size_t stage = 0; stage < plan.stage_starts.size(); ++stage) {
    const int end = stage + 1 < plan.stage_starts.size() ? plan.stage_starts[stage + 1] : job.layers + 1;
    layers.push_back(end - std::max(plan.stage_starts[stage], 1));
  }
  int& giver = layers[job.below(static_cast<int>(layers.size()))];
  if (giver > 0) --giver, ++layers[job.below(static_cast<int>(layers.size()))];
  return fmt::format("parallel.pipeline={} parallel.stage_layers={} ", plan.mesh.pipeline, fmt::join(layers, ","));
}

// What an expert might try: a mesh, and a few of all the other keys.
std::string random_pins(RandomJob& job, const std::optional<PlannedModel>& automatic) {
  std::string pins;
  const auto maybe = [&](int in, const char* key, auto value) {
    if (job.below(in) == 0) pins += fmt::format("{}={} ", key, value);
  };
  if (automatic && automatic->plan.mesh.pipeline > 1 && job.below(4) == 0) return nearby_stages(job, automatic->plan);
  const int tensor = random_divisor(job, job.ranks, 16);
  if (job.below(3) > 0)
    pins = fmt::format("parallel.tensor={} parallel.pipeline={} ", tensor,
                       random_divisor(job, job.ranks / tensor, job.layers));
  maybe(4, "parallel.schedule", job.one_of({"1f1b", "fill_drain", "interleaved", "chimera", "zb_h1", "zb_v"}));
  maybe(10, "parallel.virtual_stages", job.one_of({2, 3, 6}));
  maybe(4, "parallel.microbatch_size", job.one_of({1, 2, 3, 4, 8, 16, 64}));
  maybe(6, "parallel.sharding", job.one_of({"megatron", "solver"}));
  maybe(8, "parallel.sequence_parallel", job.one_of({"true", "false"}));
  maybe(3, "memory.recompute", job.one_of({"none", "selective", "full"}));
  maybe(4, "memory.shard_param_frac",
        job.one_of({"0", "1", "0.5", "0 memory.offload_optim_frac=1", "1 memory.offload_optim_frac=0.5",
                    "1 memory.offload_optim_frac=1", "1 memory.offload_optim_frac=1 memory.offload_param_frac=1"}));
  maybe(8, "memory.reduce_gradients", job.one_of({"step", "microbatch"}));
  maybe(10, "memory.max_prefetch", job.one_of({0, 1, 4}));
  return pins;
}

// The advised count must fit, and some of the smaller ones that it could have named must not.
void check_advice(RandomJob& job, const std::string& refusal) {
  const size_t place = refusal.find("It fits on ");
  const int advised = place == std::string::npos ? 4104 : std::stoi(refusal.substr(place + 11));
  if (advised <= 4096) CHECK(job.plan("", advised).refusal == "");
  const auto nameable = [](int count) { return count <= 8 ? count : count / 8 * 8; };
  const int fewer = advised - 1;
  for (const int count : std::set{nameable(fewer), nameable(fewer / 2 + 1), nameable(1 + job.below(fewer))}) {
    CAPTURE(advised, count);
    if (count > job.ranks) CHECK(!job.plan("", count).model);
  }
}

void check_job(uint64_t seed, bool at_scale, int tries) {
  RandomJob job(seed, at_scale);
  const RandomJob::Outcome automatic = job.plan("");
  CAPTURE(seed, job.description(), automatic.refusal);
  if (automatic.model) {
    CHECK_NOTHROW(verify_all(automatic.model->compiled));
  } else {
    REQUIRE(automatic.refusal.starts_with("the model does not fit"));
    check_advice(job, automatic.refusal);
  }
  std::optional<RandomJob::Outcome> uncapped;
  for (int attempt = 0; attempt < tries; ++attempt) {
    const std::string pins = random_pins(job, automatic.model);
    const RandomJob::Outcome pinned = job.plan(pins);
    if (!pinned.model) continue;
    const auto lines = [](const RandomJob::Outcome& own) {
      return own.model ? fmt::format("{}; complete: {}", fmt::join(describe_plan(*own.model), "; "),
                                     own.model->search_complete)
                       : "";
    };
    // Pins may leave no choice but to use the share that automatic placement keeps spare, which is more memory.
    const bool has_more =
        automatic.model && pinned.model->compiled.device_bytes > automatic.model->plan.placement.device_bytes;
    if (has_more && !uncapped) uncapped = job.plan("memory.steady_cuda_cap_ratio=1");
    const RandomJob::Outcome& rival = has_more ? *uncapped : automatic;
    CAPTURE(pins, has_more, lines(rival), lines(pinned));
    CHECK(rival.model.has_value());
    if (rival.model) CHECK(pinned.model->step_seconds >= 0.97 * rival.model->step_seconds);
  }
}

// TESSERA_PLAN_SEEDS=FIRST,COUNT chooses others.
void check_jobs(int count, bool at_scale, int tries) {
  const char* chosen = std::getenv("TESSERA_PLAN_SEEDS");
  const std::string text = chosen != nullptr ? chosen : fmt::format("0,{}", count);
  const int first = std::stoi(text), end = first + std::stoi(text.substr(text.find(',') + 1));
  for (int seed = first; seed < end; ++seed) check_job(seed, at_scale, tries);
}

}  // namespace

TEST_CASE("No pin beats the planner, and its refusals and advice are true", "[planner][pins]") {
  for (const int seed : {2, 4, 5, 6, 7, 8, 10, 11}) check_job(seed, false, 4);  // Those that are quick to plan.
}
TEST_CASE("No pin beats the planner, in many small jobs", "[.at-length][small-pins]") { check_jobs(40, false, 6); }
TEST_CASE("No pin beats the planner, at the scale of a cluster", "[.at-length][large-pins]") {
  check_jobs(16, true, 5);
}
