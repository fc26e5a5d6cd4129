#include "run_tokenizer.hpp"
#include "tasks.hpp"
#include "tessera/core/progress.hpp"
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

class NextToken : public Task {
  std::string_view items() const override { return "tokens"; }
  std::string_view changed_data() const override {
    return "data.train holds other tokens or another loss mask than before, at the same length";
  }
  std::optional<int64_t> tokens_per_sample(const DataSettings& data) const override { return data.sequence_length; }
  void record(const RunData& data, CheckpointHeader& header) const override { header.model_files = data.model_files; }

  RunData open_data(const RunSetup& setup, const Job& job, std::optional<Packing> train_packing) const override {
    const DataSettings& data = setup.settings.data;
    std::unique_ptr<TokenData> train, validation;
    if (setup.training) train = open_tokens(setup, "data.train", data.train, train_packing.value_or(data.packing), job);
    if (!data.validation.empty())
      validation = open_tokens(setup, "data.validation", data.validation, data.packing, job);
    ModelFiles files = settle_model_files(setup, train.get(), validation.get(), job);
    const bool has_documents = train && train->has_documents();
    return {.train = std::move(train),
            .validation = std::move(validation),
            .model_files = std::move(files),
            .has_documents = has_documents};
  }

  RunData open_inputs(const RunSetup& setup, const std::filesystem::path& /*file*/, const Job& /*job*/) const override {
    throw SharedError(ExitStatus::bad_input,
                      fmt::format("{}: predict is for model.family = network; to use a language model, export it",
                                  setup.deck.origin("model.family")));
  }

  int64_t count_samples(const RunSetup& setup, const Job& job) const override {
    const DataSettings& data = setup.settings.data;
    const auto train = open_tokens(setup, "data.train", data.train, data.packing, job);
    settle_model_files(setup, train.get(), nullptr, job);  // A run would refuse data that does not suit its model.
    return train->samples();
  }
};

}  // namespace

const Task& next_token_task() {
  static const NextToken task;
  return task;
}

}  // namespace tessera
