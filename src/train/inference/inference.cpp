#include "tessera/train/inference.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "../references.hpp"
#include "rollout.hpp"
#include "tessera/comm/number_bytes.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/data/predictions.hpp"
#include "tessera/setup/dataset_order.hpp"
#include "tessera/setup/task.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

void require_finite_outputs(std::span<const float> values, int64_t first_sample, int64_t sample_elements) {
  const auto bad = std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
  if (bad == values.end()) return;
  throw Error(ExitStatus::diverged, fmt::format("the network gives {} for sample {}; nothing was written", *bad,
                                                first_sample + (bad - values.begin()) / sample_elements));
}

// Rank 0 collects the ranks' outputs, and writes each run of samples once all before it have been written.
class PredictionCollector {
 public:
  PredictionCollector(PredictionWriter* writer, int64_t sample_elements, const Job& job)
      : writer_(writer), sample_elements_(sample_elements), job_(job) {}

  void add(const Outputs& outputs) {
    const std::vector<std::string> places = job_.gather_on_first(std::to_string(outputs.first_sample));
    const std::vector<std::string> values = job_.gather_on_first(string_of<float>(outputs.values));
    job_.on_first_rank([&] {
      for (size_t rank = 0; rank < values.size(); ++rank) {
        if (!values[rank].empty()) waiting_[std::stoll(places[rank])] = numbers_from<float>(values[rank]);
      }
      while (const auto next = waiting_.extract(written_)) write(next.mapped());
    });
  }

 private:
  void write(const std::vector<float>& values) {
    require_finite_outputs(values, written_, sample_elements_);
    writer_->write(written_, 0, values);
    written_ += std::ssize(values) / sample_elements_;
  }

  PredictionWriter* writer_;  // Rank 0's.
  int64_t sample_elements_;
  const Job& job_;
  int64_t written_ = 0;
  std::map<int64_t, std::vector<float>> waiting_;  // By first sample. At most one batch.
};

void require_new_output(const DataSettings& data, const fs::path& input, const fs::path& output) {
  std::vector<std::string> inputs = {input.string()};
  for (const auto& patterns : {data.train, data.validation})
    inputs.insert(inputs.end(), patterns.begin(), patterns.end());
  require_replaceable(output, inputs);
}

// A microbatch's outputs are one message.
void require_small_messages(const Engine& engine) {
  const int64_t samples = engine.model().plan.microbatch_size;
  const int64_t bytes = samples * element_count(engine.output_shape()) * size_of(DType::f32);
  if (bytes <= INT32_MAX) return;
  refuse("the outputs of a microbatch of {} take {}, past the limit of 2 GiB; use a smaller parallel.microbatch_size",
         samples, format_bytes(bytes));
}

// A batch at a time. Every rank gets all of its outputs, since any may need them as inputs.
void roll_out(Engine& engine, Rollout& rollout, int64_t batch_size, int steps, PredictionWriter* writer,
              const Job& job) {
  const int64_t size = element_count(engine.output_shape());
  for (int64_t first = 0; first < rollout.samples(); first += batch_size) {
    const Range samples{first, std::min(first + batch_size, rollout.samples())};
    rollout.start(samples);
    for (int step = 0; step < steps; ++step) {
      std::vector<float> all(samples.size() * size);
      const auto share_out = [&](const Batch& /*batch*/, const Outputs& outputs) {
        const std::vector<std::string> places = job.gather_all(std::to_string(outputs.first_sample));
        const std::vector<std::string> values = job.gather_all(string_of<float>(outputs.values));
        for (size_t rank = 0; rank < values.size(); ++rank) {
          if (!values[rank].empty())
            std::ranges::copy(numbers_from<float>(values[rank]),
                              all.begin() + (std::stoll(places[rank]) - first) * size);
        }
      };
      engine.evaluate(rollout, {samples, share_out});
      job.on_first_rank([&] {
        require_finite_outputs(all, first, size);
        writer->write(first, step, all);
      });
      rollout.advance(std::move(all));
    }
  }
}

Validation score_entries(Engine& engine, const RunData& data, const OutputHandler& take_outputs) {
  if (data.validation_entries.size() < 2) return {engine.evaluate(*data.validation, {.take_outputs = take_outputs})};
  Sums sums;
  int64_t scored = 0;
  double weight = 0;
  std::vector<std::optional<double>> losses;
  for (const DataEntry& entry : data.validation_entries) {
    const Scores own = engine.evaluate(*data.validation, {entry.samples, take_outputs});
    for (const auto& [name, mean] : own.means) sums[name] += mean * own.weight;
    weight += own.weight;
    scored += own.scored_targets;
    losses.push_back(own.scored_targets > 0 ? std::optional(own.loss()) : std::nullopt);
  }
  return {{sums, scored, weight}, losses};
}

}  // namespace

Validation validate(Engine& engine, const RunData& data, const Job& job) {
  heartbeat("validating");
  if (!data.errors) return score_entries(engine, data, {});
  Validation found = score_entries(engine, data, std::bind_front(&OutputMetric::add, data.errors.get()));
  found.channels = data.errors->finish(job);
  return found;
}

Assessment assess(const RunSetup& setup, const Job& job) {
  const DataSettings& settings = setup.settings.data;
  const RunData data =
      task_of(setup.architecture).open_data(setup, hold_out(settings.train, {}, settings.format), job, std::nullopt);
  Engine engine(setup, job);
  References references = setup.header.references;
  supply_references(setup, {data.validation.get()}, engine, references, job);
  Assessment result{validate(engine, data, job), data.validation->samples()};
  for (const DataEntry& entry : data.validation_entries) result.entries.push_back(entry.name);
  return result;
}

int64_t predict(const RunSetup& setup, const fs::path& input, const fs::path& output, std::optional<int> rollout_steps,
                const Job& job) {
  job.on_first_rank([&] { require_new_output(setup.settings.data, input, output); });
  const RunData data = task_of(setup.architecture).open_inputs(setup, input, rollout_steps.has_value(), job);
  const int64_t samples = data.validation->samples();
  Engine engine(setup, job);
  std::optional<Rollout> rollout;
  job.agree([&] {
    if (!rollout_steps) return;
    if (!is_regression(setup.architecture.network.loss))
      refuse("--rollout feeds the outputs back, which a classifier's logits do not allow");
    rollout.emplace(data, setup.settings.data, setup.architecture.network.input_shape, engine.output_shape());
  });
  std::unique_ptr<PredictionWriter> writer;
  job.on_first_rank([&] {
    require_small_messages(engine);
    writer = std::make_unique<PredictionWriter>(
        output, samples, engine.output_shape(), setup.settings.data.channel_axis, data.normalization,
        channels_in_order_of(data.normalization.sources.targets, setup.settings.data.targets), rollout_steps);
  });
  heartbeat("predicting");
  if (rollout && rollout_steps) {
    roll_out(engine, *rollout, setup.settings.train.batch_size, *rollout_steps, writer.get(), job);
  } else {
    PredictionCollector collector(writer.get(), element_count(engine.output_shape()), job);
    engine.evaluate(*data.validation,
                    {.take_outputs = [&](const Batch& /*batch*/, const Outputs& outputs) { collector.add(outputs); }});
  }
  job.on_first_rank([&] { writer->finish(); });
  return samples;
}

}  // namespace tessera
