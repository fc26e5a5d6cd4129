#pragma once

#include <filesystem>
#include <optional>

#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/data/normalization.hpp"
#include "tessera/deck/settings.hpp"

// `source` is what model.init_from names: a Hugging Face folder or a Tessera checkpoint.
namespace tessera {

// A head that is stored apart from its embedding, with other values, is not tied, whatever config.json says.
Architecture read_pretrained_architecture(const std::filesystem::path& source);
// The same, but nothing where the deck describes a `network` and the folder holds only weights.
std::optional<Architecture> supplied_architecture(const std::filesystem::path& source, bool network);

// The scales on which a network's weights were trained; nothing for a folder without normalization.json.
std::optional<Normalization> read_pretrained_normalization(const std::filesystem::path& source);

// A checkpoint's files, with a mark if its deck shows that it learnt from raw text.
ModelFiles stored_model_files(const CheckpointHeader& header);
// The reverse: no mark where the deck says as much.
ModelFiles files_to_store(ModelFiles files, const DeckValues& deck);

// The files to keep for export: the source's configuration, and the tokenizer of `model.tokenizer` or the source.
ModelFiles read_model_files(const ModelSettings& model);

// The same for a run whose model.tokenizer has changed. `stored` stands in for the source, unless the source's own
// tokenizer is wanted again.
ModelFiles reread_model_files(const ModelSettings& model, const ModelFiles& stored);

// Collective. Every weight is filled exactly once, or all ranks throw one SharedError.
void load_pretrained_weights(const std::filesystem::path& source, StateShards& state, const Job& job);

}  // namespace tessera
