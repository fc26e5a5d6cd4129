#pragma once

#include <cstdint>
#include <span>

#include "tessera/checkpoint/checkpoint.hpp"

// The ids at which generation starts and stops, in config.json and generation_config.json.
namespace tessera {

// Generation stops at these as well as where it did. A file that lists them all stays as it is.
void add_stop_tokens(ModelFiles& files, std::span<const int64_t> stops);

// Gives a model that has no generation_config.json one with the ids of its config.json.
void complete_generation_config(ModelFiles& files);

// For `files` whose tokenizer was that of `before` and is now that of `source`. Ids that now mean other tokens give
// way to the source's, and the source's stop tokens count too.
void follow_new_tokenizer(ModelFiles& files, const ModelFiles& before, const ModelFiles& source);

// Adds the tokenizer's own end token, with which its texts end, and its start token if the model names none.
void add_tokenizers_ids(ModelFiles& files, int64_t vocab_size);

}  // namespace tessera
