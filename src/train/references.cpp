#include "references.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "origin.hpp"
#include "tessera/comm/ask_first_rank.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/core/stopwatch.hpp"

namespace tessera {
namespace {

// Each is given to one rank, and is 0 on the others, so a sum of their bits collects them.
std::vector<float> log_ratios(Engine& engine, const DataSource& data, Range samples, const Job& job) {
  std::vector<int64_t> bits(samples.size());
  const auto take = [&](const Batch& /*batch*/, const Outputs& outputs) {
    for (int64_t index = 0; index < std::ssize(outputs.values); ++index)
      bits[outputs.first_sample + index - samples.begin] = std::bit_cast<uint32_t>(outputs.values[index]);
  };
  engine.evaluate(data, {samples, take, log_ratio_result});
  job.sum(bits);
  std::vector<float> values;
  for (const int64_t word : bits) {
    if (std::isfinite(values.emplace_back(std::bit_cast<float>(static_cast<uint32_t>(word))))) continue;
    throw SharedError(ExitStatus::diverged, fmt::format("the initial weights give pair {} the log-ratio {}",
                                                        samples.begin + std::ssize(values) - 1, values.back()));
  }
  return values;
}

void load_reference_weights(const RunSetup& setup, Engine& engine, const Job& job) {
  try {
    if (find_origin(setup, job).weights != setup.header.origin.weights) {
      const std::optional<std::filesystem::path>& source = setup.settings.model.init_from;
      throw SharedError(ExitStatus::bad_input,
                        fmt::format("{} not give the weights from which the run began",
                                    source ? fmt::format("model.init_from = {} does", source->string())
                                           : "without model.init_from, run.seed and model.init_std do"));
    }
    engine.load_initial_weights();
  } catch (const SharedError& error) {
    throw SharedError(
        error.status(),
        fmt::format("DPO needs the run's initial weights for pairs that it has not seen: {}", error.what()));
  }
}

}  // namespace

bool supply_references(const RunSetup& setup, std::vector<DataSource*> sources, Engine& engine, References& references,
                       const Job& job, const GoOn& go_on) {
  if (setup.settings.train.objective != Objective::dpo) return true;
  std::erase(sources, nullptr);
  std::vector<std::string> keys;
  int64_t missing = 0;
  for (DataSource* source : sources) {
    const std::string fingerprint = ask_first_rank(job, [&] { return source->fingerprint(); });
    keys.push_back(fmt::format("{}-{}-{}", fingerprint, source->samples(), setup.settings.data.sequence_length));
    missing += source->samples() - std::ssize(references[keys.back()]);
    source->computed_feeds[reference_feed] = {};
  }
  std::erase_if(references, [&](const auto& list) { return std::ranges::count(keys, list.first) == 0; });
  bool swapped = false;
  const auto restore_weights = [&] {
    if (std::exchange(swapped, false)) engine.load(setup);
  };
  if (missing > 0) note(fmt::format("data    computing the reference log-probabilities of {} pairs", missing));
  for (size_t index = 0; index < sources.size(); ++index) {
    std::vector<float>& values = references[keys[index]];
    while (std::ssize(values) < sources[index]->samples()) {
      if (setup.header.step > 0 && !std::exchange(swapped, true)) load_reference_weights(setup, engine, job);
      heartbeat("computing the reference log-probabilities");
      const Stopwatch watch;
      // About as long as a training step.
      const int64_t end = std::min(std::ssize(values) + 3 * setup.settings.train.batch_size, sources[index]->samples());
      std::ranges::copy(log_ratios(engine, *sources[index], {std::ssize(values), end}, job),
                        std::back_inserter(values));
      if (go_on && !go_on(watch.seconds(), restore_weights)) return false;
    }
    sources[index]->computed_feeds[reference_feed] = values;
  }
  restore_weights();
  return true;
}

}  // namespace tessera
