#include "tessera/setup/run_data.hpp"

#include <algorithm>
#include <cmath>

#include "network_data.hpp"
#include "run_tokenizer.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/data/held_out.hpp"
#include "tessera/data/token_data.hpp"

namespace tessera {
namespace {

std::unique_ptr<TokenData> open_tokens(const RunSetup& setup, const char* key, std::span<const std::string> patterns,
                                       Packing packing, const Job& job) {
  const DataSettings& data = setup.settings.data;
  heartbeat("opening the data");
  std::unique_ptr<TokenData> opened;
  job.agree([&] {
    opened = std::make_unique<TokenData>(key, patterns, data.format, data.sequence_length,
                                         setup.architecture.vocab_size, packing);
  });
  return opened;
}

}  // namespace

RunData open_data(const RunSetup& setup, const Job& job, std::optional<Packing> train_packing) {
  if (setup.architecture.family == Family::network) return open_network_data(setup, job);
  const DataSettings& data = setup.settings.data;
  std::unique_ptr<TokenData> train, validation;
  if (setup.training) train = open_tokens(setup, "data.train", data.train, train_packing.value_or(data.packing), job);
  if (!data.validation.empty()) validation = open_tokens(setup, "data.validation", data.validation, data.packing, job);
  ModelFiles files = settle_model_files(setup, train.get(), validation.get(), job);
  const bool has_documents = train && train->has_documents();
  return {.train = std::move(train),
          .validation = std::move(validation),
          .model_files = std::move(files),
          .has_documents = has_documents};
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
  data.train = hold_out(data.train, data.validation, data.format).kept;
  if (setup.architecture.family == Family::network) return count_network_samples(setup, job);
  const auto train = open_tokens(setup, "data.train", data.train, data.packing, job);
  settle_model_files(setup, train.get(), nullptr, job);  // A run would refuse data that does not suit its model.
  return train->samples();
}

}  // namespace tessera
