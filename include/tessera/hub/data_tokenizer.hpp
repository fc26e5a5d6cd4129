#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/deck/settings.hpp"

// Whether a run's token files mean to its model what they meant to their maker.
namespace tessera {

struct TokenSource {
  std::filesystem::path path;
  DataFormat format = DataFormat::text;
  bool trains = false;  // Otherwise it validates.
};

struct TokenReadingModel {
  ModelFiles files;
  std::string name;  // For messages.
  int64_t vocab_size = 0;
  bool trained = false;          // Its ids have a meaning, even if no file says which.
  bool takes_tokenizer = false;  // model.tokenizer would replace its own.
};

// Collective, with the reading shared out over the ranks. Leaves out files that have no record of their tokenizer,
// and those whose record an earlier file of the same list has.
std::vector<TokenSource> distinct_records(std::span<const TokenSource> sources, const Job& job);

// Refuses raw text, unless the model and the other files take each byte for a token; the model is then marked as one
// that does. `recorded` is the result of distinct_records.
void require_fitting_text(TokenReadingModel& model, std::span<const TokenSource> sources,
                          std::span<const TokenSource> recorded);

// Refuses records that contradict the model or each other. Returns the model's files with the tokenizer, templates
// and stop tokens of those that train it, which come first.
ModelFiles files_after_training(const TokenReadingModel& model, std::span<const TokenSource> recorded);

// How many rows of an embedding the tokenizer among these files needs. It is 0 if they have none.
int64_t tokenizer_size(const ModelFiles& files, const std::string& owner);

}  // namespace tessera
