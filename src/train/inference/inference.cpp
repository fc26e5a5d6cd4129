#include "tessera/train/inference.hpp"

#include <algorithm>
#include <array>
#include <cmath>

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

void write_outputs(PredictionWriter& writer, int frame, const Outputs& outputs) {
  const std::vector<float>& values = outputs.values;
  const auto bad = std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
  if (bad != values.end()) {
    throw Error(ExitStatus::diverged,
                fmt::format("the network gives {} for sample {}; nothing was written", *bad,
                            outputs.first_sample + (bad - values.begin()) / outputs.part.elements(outputs.shape)));
  }
  writer.write(outputs.first_sample, frame, values, outputs.part);
}

// Collective. Ranks send their outputs in turn, so that none holds more than two ranks' at once. `pass` turns the
// sender's values into this rank's copy, which may be empty. All ranks call `use` together.
void pass_around(const Outputs& own, const Job& job, const std::function<void(std::string&, int)>& pass,
                 const std::function<void(const Outputs&)>& use) {
  const std::array<int64_t, 2> place{own.first_sample, own.part.index};
  const std::vector<std::string> places = job.gather_all(own.values.empty() ? "" : string_of<int64_t>(place));
  for (int rank = 0; rank < job.size(); ++rank) {
    if (places[rank].empty()) continue;
    std::string bytes = rank == job.rank() ? string_of<float>(own.values) : "";
    pass(bytes, rank);
    const std::vector<int64_t> where = numbers_from<int64_t>(places[rank]);
    Outputs arrived{
        .shape = own.shape, .first_sample = where[0], .values = numbers_from<float>(bytes), .part = own.part};
    arrived.part.index = where[1];
    use(arrived);
  }
}

void require_new_output(const DataSettings& data, const fs::path& input, const fs::path& output) {
  std::vector<std::string> inputs = {input.string()};
  for (const auto& patterns : {data.train, data.validation})
    inputs.insert(inputs.end(), patterns.begin(), patterns.end());
  require_replaceable(output, inputs);
}

// A microbatch's outputs are one message.
void require_small_messages(const Engine& engine) {
  const int64_t samples = engine.model().plan.microbatch_size;
  const int64_t bytes = samples * engine.output_part().elements(engine.output_shape()) * size_of(DType::f32);
  if (bytes <= INT32_MAX) return;
  refuse(
      "a rank's outputs of a microbatch of {} take {}, past the limit of 2 GiB; use a smaller parallel.microbatch_size "
      "or a larger parallel.context",
      samples, format_bytes(bytes));
}

// A batch at a time. Every rank is shown all of its outputs, since any may need them as inputs. Rank 0 has the writer.
void roll_out(Engine& engine, Rollout& rollout, int64_t batch_size, int steps, PredictionWriter* writer,
              const Job& job) {
  const auto to_all = [&](std::string& bytes, int rank) { job.broadcast(bytes, rank); };
  for (int64_t first = 0; first < rollout.samples(); first += batch_size) {
    const Range samples{first, std::min(first + batch_size, rollout.samples())};
    rollout.start(samples);
    for (int step = 0; step < steps; ++step) {
      const auto use = [&](const Outputs& outputs) {
        job.on_first_rank([&] { write_outputs(*writer, step, outputs); });
        rollout.take(outputs);
      };
      engine.evaluate(
          rollout, {samples, [&](const Batch& /*batch*/, const Outputs& own) { pass_around(own, job, to_all, use); }});
      rollout.advance();
    }
  }
}

void predict_once(Engine& engine, const DataSource& data, PredictionWriter* writer, const Job& job) {
  const auto to_first = [&](std::string& bytes, int rank) { job.send_to_first(bytes, rank); };
  const auto write = [&](const Outputs& outputs) { job.on_first_rank([&] { write_outputs(*writer, 0, outputs); }); };
  engine.evaluate(data, {.take_outputs = [&](const Batch& /*batch*/, const Outputs& own) {
                    pass_around(own, job, to_first, write);
                  }});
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
    rollout.emplace(data, setup.settings.data, setup.architecture.network.input_shape, engine.output_shape(),
                    engine.output_part());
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
    predict_once(engine, *data.validation, writer.get(), job);
  }
  job.on_first_rank([&] { writer->finish(); });
  return samples;
}

}  // namespace tessera
