#include <algorithm>

#include "../model_files.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/data/token_reader.hpp"
#include "tessera/hub/data_tokenizer.hpp"
#include "tokenizer_record.hpp"
#include "vocabulary.hpp"

// Which models may read text as it is.
namespace tessera {
namespace {

constexpr int64_t byte_values = 256;

// Whether over a quarter of the ids are above the bytes. A few special tokens among bytes stay below that.
bool holds_wide_tokens(const TokenSource& source) {
  const auto reader = open_token_reader(source.path, source.format, 0);
  std::vector<int64_t> tokens(std::min<int64_t>(reader->size(), 4096));
  std::vector<uint8_t> scored(tokens.size());
  reader->read(0, tokens, scored);
  heartbeat();
  return 4 * std::ranges::count_if(tokens, [](int64_t token) { return token >= byte_values; }) > std::ssize(tokens);
}

}  // namespace

void require_fitting_text(TokenReadingModel& model, std::span<const TokenSource> sources,
                          std::span<const TokenSource> recorded) {
  const auto text = std::ranges::find(sources, DataFormat::text, &TokenSource::format);
  if (text == sources.end()) return;
  const auto refuse_text = [&](const std::string& cause) {
    refuse(
        "{}: {} is raw text, whose bytes would be taken for token ids, but {}. Tokenize it with "
        "`scripts/prepare_text.py "
        "MODEL_FOLDER tokens.h5 {}`, and name tokens.h5 in its place",
        text->trains ? "data.train" : "data.validation", text->path.string(), cause, text->path.string());
  };
  if (has_tokenizer(model.files)) {
    if (!Vocabulary(model.files, model.name).is_bytes()) refuse_text(model.name + " has a tokenizer");
    return;
  }
  if (!recorded.empty()) {
    const std::filesystem::path& file = recorded.front().path;
    if (!Vocabulary(read_recorded_tokenizer(file), file).is_bytes()) refuse_text(file.string() + " has a tokenizer");
  }
  if (model.vocab_size > byte_values) {
    if (model.trained && !model.files.contains(byte_tokens_mark)) {
      refuse_text(fmt::format("{} has a vocabulary of {} tokens", model.name, model.vocab_size));
    }
    const auto other =
        std::ranges::find_if(sources, [](const auto& source) { return source.format != DataFormat::text; });
    if (other != sources.end() && holds_wide_tokens(*other)) {
      refuse_text(other->path.string() + " holds the ids of a tokenizer");
    }
  }
  model.files[byte_tokens_mark] = "true";
}

}  // namespace tessera
