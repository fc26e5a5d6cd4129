#include <fmt/ranges.h>

#include <map>

#include "run_tokenizer.hpp"
#include "shared_survey.hpp"
#include "tasks.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/data/token_data.hpp"
#include "tessera/hub/pretrained.hpp"

namespace tessera {
namespace {

// Entries share no packed row if each is drawn, measured or split on its own.
std::unique_ptr<TokenData> open_tokens(const RunSetup& setup, const HeldOut& list, bool validation, Packing packing,
                                       const Job& job) {
  const DataSettings& data = setup.settings.data;
  const bool split = data.validation_fraction > 0;
  TokenRequest request{.key = validation && !split ? "data.validation" : "data.train",
                       .patterns = list.kept,
                       .format = data.format,
                       .sequence_length = data.sequence_length,
                       .vocab_size = setup.architecture.vocab_size,
                       .packing = packing,
                       .pairs = setup.settings.train.objective == Objective::dpo,
                       .split = {data.validation_fraction, validation && split},
                       .counts_later = true};
  heartbeat("opening the data");
  std::unique_ptr<TokenData> opened;
  std::vector<int64_t> counts;
  const FileSurvey survey = share_survey(TokenData::surveyor(request), job);
  job.agree([&] {
    if (list.entries.size() > 1 && (validation || split || !data.weights.empty()))
      request.entry_files = files_by_entry(list, data.format);
    opened = std::make_unique<TokenData>(request, survey);
    counts = opened->count_rows(job.rank(), job.size());
  });
  if (packing == Packing::packed) job.sum(counts);
  job.agree([&] { opened->settle(counts); });
  return opened;
}

// A module that has an adapter in every block is named once, without the block.
std::vector<std::string> shortened_targets(const std::vector<std::string>& modules, int64_t layers) {
  std::map<std::string, std::vector<std::string>> by_name;
  for (const std::string& module : modules) {
    const size_t number = module.find_first_of("0123456789");
    by_name[number == std::string::npos ? module : module.substr(module.find('.', number) + 1)].push_back(module);
  }
  std::vector<std::string> targets;
  for (auto& [name, found] : by_name) {
    if (std::ssize(found) == layers) found = {name};
    targets.insert(targets.end(), found.begin(), found.end());
  }
  return targets;
}

// A language model learns the next token, or which of two replies is preferred.
class LanguageTask : public Task {
  std::string_view items() const override { return "tokens"; }
  std::string_view changed_data() const override {
    return "data.train holds other tokens or another loss mask than before, at the same length";
  }
  bool counts_tokens() const override { return true; }
  void record(const RunData& data, CheckpointHeader& header) const override { header.model_files = data.model_files; }

  // An adapter that is trained further keeps its settings.
  void inherit_settings(RunSetup& setup) const override {
    const ModelSettings& model = setup.settings.model;
    if (setup.checkpoint || !model.init_from || setup.settings.lora.rank == 0) return;
    std::optional<LoraSettings> lora = pretrained_lora(model);
    if (!lora) return;
    const std::string source = model.adapter.value_or(*model.init_from);
    if (std::ranges::count(lora->targets, "lm_head") > 0)
      refuse("{}: has an adapter of lm_head, which Tessera can merge but not train further; set lora.rank = 0", source);
    const auto inherit = [&](const char* key, auto&& value) {
      setup.deck.replace_default(key, fmt::format("{}", std::forward<decltype(value)>(value)), source);
    };
    inherit("lora.alpha", lora->alpha);
    inherit("lora.dropout", lora->dropout);
    inherit("lora.rslora", lora->rslora);
    inherit("lora.targets", fmt::join(shortened_targets(lora->targets, setup.architecture.layers), ", "));
    if (setup.architecture.tie_embeddings) std::erase(lora->also_train, "lm_head.weight");
    if (!lora->also_train.empty()) inherit("lora.also_train", fmt::join(lora->also_train, ", "));
  }

  RunData open_data(const RunSetup& setup, const HeldOut& files, const Job& job,
                    std::optional<Packing> train_packing) const override {
    const DataSettings& data = setup.settings.data;
    std::unique_ptr<TokenData> train, validation;
    if (setup.training) train = open_tokens(setup, files, false, train_packing.value_or(data.packing), job);
    if (data.has_validation()) {
      const HeldOut list = data.validation.empty() ? files : hold_out(data.validation, {}, data.format);
      validation = open_tokens(setup, list, true, data.packing, job);
    }
    ModelFiles model_files = settle_model_files(setup, train.get(), validation.get(), job);
    const bool has_documents = train && train->has_documents();
    RunData opened{.train = std::move(train),
                   .validation = std::move(validation),
                   .model_files = std::move(model_files),
                   .has_documents = has_documents};
    find_entries(opened, data, files, job);
    return opened;
  }

  RunData open_inputs(const RunSetup& setup, const std::filesystem::path& /*file*/, bool /*marks_missing*/,
                      const Job& /*job*/) const override {
    throw SharedError(ExitStatus::bad_input,
                      fmt::format("{}: predict is for model.family = network; to use a language model, export it",
                                  setup.deck.origin("model.family")));
  }

  int64_t count_samples(const RunSetup& setup, const HeldOut& files, const Job& job) const override {
    const auto train = open_tokens(setup, files, false, setup.settings.data.packing, job);
    settle_model_files(setup, train.get(), nullptr, job);  // A run would refuse data that does not suit its model.
    return train->samples();
  }
};

}  // namespace

const Task& language_task() {
  static const LanguageTask task;
  return task;
}

}  // namespace tessera
