#include "run_tokenizer.hpp"

#include <algorithm>

#include "tessera/core/log.hpp"
#include "tessera/hub/data_tokenizer.hpp"
#include "tessera/hub/pretrained.hpp"

namespace tessera {
namespace {

void append_sources(std::vector<TokenSource>& sources, const TokenData* data, bool trains) {
  if (data == nullptr) return;
  const std::vector<DataFile> files = data->files();
  const std::vector<DataFormat> formats = data->formats();
  for (size_t index = 0; index < files.size(); ++index) sources.push_back({files[index].path, formats[index], trains});
}

TokenReadingModel model_at_start(const RunSetup& setup) {
  const ModelSettings& settings = setup.settings.model;
  TokenReadingModel model{.vocab_size = setup.architecture.vocab_size, .takes_tokenizer = !settings.tokenizer};
  bool reads_deck = true;
  if (setup.checkpoint) {
    const DeckValues current = setup.deck.resolved(setup.architecture);
    const auto unchanged = [&](const char* key) { return same_value(setup.header.deck, current, key); };
    model.name = setup.checkpoint->string();
    model.files = stored_model_files(setup.header);
    // A run trained from scratch that resumes on the same data cannot have a tokenizer mismatch.
    model.trained =
        !setup.training || settings.is_pretrained() || !unchanged("data.train") || !unchanged("data.format");
    model.takes_tokenizer &= setup.training;
    reads_deck = setup.training && !unchanged("model.tokenizer");
    if (reads_deck) model.files = reread_model_files(settings, model.files);
  } else {
    model.name = settings.init_from ? "model.init_from = " + settings.init_from->string() : "the model";
    model.files = read_model_files(settings);
    model.trained = settings.is_pretrained();
  }
  if (reads_deck && settings.tokenizer) model.name = "model.tokenizer = " + settings.tokenizer->string();
  return model;
}

// Even if the data has none of the extra tokens, a prompt to the exported model may.
void check_tokenizer_size(const RunSetup& setup, const ModelFiles& files, const std::string& owner) {
  const ModelSettings& model = setup.settings.model;
  const bool grows = std::ranges::count(model.extend, "model.vocab_size") > 0;
  if (!setup.training || setup.checkpoint || !model.init_from || !(grows || model.tokenizer)) return;
  const int64_t needed = tokenizer_size(files, owner), size = setup.architecture.vocab_size;
  if (needed <= size) return;
  const std::string text =
      fmt::format("the tokenizer has {0} tokens, and the model only {1}; set {2}model.vocab_size = {0}", needed, size,
                  grows ? "" : "model.extend = vocab_size and ");
  if (grows) refuse("{}: {}", setup.deck.origin("model.extend"), text);
  warn(text);
}

void broadcast_files(ModelFiles& files, const Job& job) {
  std::string names;
  for (const auto& [name, contents] : files) names += name + '\0';
  job.broadcast(names);
  for (size_t at = 0; at < names.size(); at = names.find('\0', at) + 1) job.broadcast(files[names.c_str() + at]);
}

}  // namespace

ModelFiles settle_model_files(const RunSetup& setup, const TokenData* train, const TokenData* validation,
                              const Job& job) {
  std::vector<TokenSource> sources;
  append_sources(sources, train, true);
  append_sources(sources, validation, false);
  const std::vector<TokenSource> recorded = distinct_records(sources, job);
  ModelFiles files;
  // Parsing a tokenizer takes up to a second and 200 MB, which one rank spends for all.
  job.on_first_rank([&] {
    TokenReadingModel model = model_at_start(setup);
    require_fitting_text(model, sources, recorded);
    files = files_to_store(files_after_training(model, recorded), setup.deck.resolved(setup.architecture));
    check_tokenizer_size(setup, files, model.name);
  });
  broadcast_files(files, job);
  return files;
}

}  // namespace tessera
