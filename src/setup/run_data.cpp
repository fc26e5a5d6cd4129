#include "tessera/setup/run_data.hpp"

#include <algorithm>
#include <cmath>

#include "tasks.hpp"
#include "tessera/core/log.hpp"
#include "tessera/data/held_out.hpp"

namespace tessera {

const Task& task_of(const Architecture& architecture) {
  return architecture.family == Family::network ? network_task() : language_task();
}

void find_entries(RunData& data, const DataSettings& settings, const HeldOut& train, const Job& job) {
  job.agree([&] {
    if (data.train && !settings.weights.empty()) data.train_entries = entries_of(*data.train, train, settings.format);
    for (size_t entry = 0; entry < data.train_entries.size(); ++entry) {
      if (settings.weights[entry] == 0 || !data.train_entries[entry].samples.empty()) continue;
      refuse("data.weights: {} has the weight {}, but gives no sample", train.entries[entry], settings.weights[entry]);
    }
    const bool split = settings.validation_fraction > 0;
    if (data.train && (split || !settings.weights.empty()))
      data.entry_starts = entry_starts(*data.train, train, settings.format);
    if (!data.validation) return;
    if (split) require_distinct_files(*data.validation);
    const HeldOut list = split ? train : hold_out(settings.validation, {}, settings.format);
    data.validation_entries = entries_of(*data.validation, list, settings.format);
    for (const DataEntry& entry : data.validation_entries) {
      if (split && entry.samples.empty())
        warn(fmt::format("{} is too small for data.validation_fraction to hold out a sample of it", entry.name));
    }
  });
}

int64_t last_step_of(const TrainSettings& train, int64_t samples, int64_t offset) {
  if (train.steps) return *train.steps;
  // Decimal fractions are inexact: 0.1 of 30 samples is 3, not a little more.
  const double end = train.epochs.value_or(0) * static_cast<double>(samples) * (1 - 1e-15);
  const double steps = (end - static_cast<double>(offset)) / static_cast<double>(train.batch_size);
  return static_cast<int64_t>(std::ceil(std::clamp(steps, 0.0, 1e15)));
}

int64_t count_training_samples(RunSetup setup, const Job& job) {
  DataSettings& data = setup.settings.data;
  const HeldOut train = hold_out(data.train, data.validation, data.format);
  data.train = train.kept;
  return task_of(setup.architecture).count_samples(setup, train, job);
}

}  // namespace tessera
