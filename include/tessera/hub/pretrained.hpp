#pragma once

#include <filesystem>
#include <optional>

#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/data/normalization.hpp"
#include "tessera/deck/settings.hpp"
#include "tessera/families/huggingface_config.hpp"
#include "tessera/graph/graph.hpp"

// `source` is what model.init_from names: a Hugging Face folder or a Tessera checkpoint.
namespace tessera {

// Where the initial weights are: the model, and the PEFT folder that goes on top of it, if any.
struct Pretrained {
  std::filesystem::path base, adapter;
};
// A model.init_from that holds only an adapter leads to the base that the adapter names.
Pretrained locate_pretrained(const ModelSettings& model);

// Of the adapter that comes with model.init_from, with its targets and also_train in full.
std::optional<LoraSettings> pretrained_lora(const ModelSettings& model);

// A head that is stored apart from its embedding, with other values, is not tied, whatever config.json says.
Architecture read_pretrained_architecture(const std::filesystem::path& source);
// The same, but nothing where the deck describes a `network` and the folder holds only weights.
// An adapter may untie the head too.
std::optional<Architecture> supplied_architecture(const ModelSettings& model, bool network);

// A folder with a config.json and no trace of weights describes a model to train from scratch.
bool has_only_config(const std::filesystem::path& source);
// Those of a folder's config.json, or of a checkpoint's deck.
TrainingHints configured_hints(const std::filesystem::path& source);

// The keys that describe a network, from a checkpoint or from a folder that has its layers.
struct NetworkSource {
  std::filesystem::path file;
  bool is_folder = false;
  DeckValues values;
};
std::optional<NetworkSource> network_source(const std::filesystem::path& source);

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

// Writes the tensors of a multimodal model that are no part of its text model into `folder`, unless they are there.
// They come from beside the checkpoint that the job starts from, or else from model.init_from.
void keep_other_tensors(const ModelFiles& files, const ModelSettings& model,
                        const std::optional<std::filesystem::path>& checkpoint, const std::filesystem::path& folder);

// Collective. Every weight is filled exactly once, or all ranks throw one SharedError. An adapter is merged, unless the
// state has adapters: then it fills those, and any that it lacks are left as they are. So are the tensors
// that model.reinitialize names, other than buffers.
void load_pretrained_weights(const ModelSettings& model, const LoraSettings& lora, const Graph& graph, Family family,
                             StateShards& state, const Job& job);

}  // namespace tessera
