#include "tessera/hub/export.hpp"

#include <algorithm>
#include <charconv>
#include <set>
#include <sstream>

#include "adapter.hpp"
#include "expert_names.hpp"
#include "model_files.hpp"
#include "multimodal.hpp"
#include "network_folder.hpp"
#include "safetensors_weights.hpp"
#include "tessera/checkpoint/checkpoint_reader.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/version.hpp"
#include "tessera/data/normalization_file.hpp"
#include "tessera/families/family.hpp"
#include "tessera/families/huggingface_config.hpp"
#include "tessera/hub/pretrained.hpp"
#include "tessera/hub/weights_fingerprint.hpp"
#include "tessera/models/layers.hpp"
#include "tokenizer/generation_ids.hpp"
#include "tokenizer/tokenizer_settings.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// The weights' metadata lists the files of an export. A mark in config.json would not do: transformers copies it
// into every model that descends from this one.
constexpr const char* own_files_key = "tessera_files";

// transformers could load one of these instead of the exported weights, or on top of them.
constexpr std::array rival_files = {weights_index_file, "pytorch_model.bin", "pytorch_model.bin.index.json",
                                    adapter_config_file, adapter_weights_file};

bool is_present(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

bool may_be_exported(const std::string& name) {
  return name == config_file || name == generation_config_file || name == normalization_file || name == network_file ||
         name == constants_file || name == unused_file || name == adapter_config_file || is_tokenizer_file(name) ||
         is_module_name(name) || std::ranges::count(processor_files, name) > 0;
}

// The list has spaces between names, and must be UTF-8. A template's name may be anything.
std::string percent_encoded(const std::string& name) {
  std::string text;
  for (const unsigned char byte : name) {
    text += byte > ' ' && byte < 0x7f && byte != '%' ? std::string(1, static_cast<char>(byte))
                                                     : fmt::format("%{:02x}", byte);
  }
  return text;
}

std::string percent_decoded(std::string text) {
  for (size_t at = text.find('%'); at != std::string::npos && at + 3 <= text.size(); at = text.find('%', at + 1)) {
    uint8_t byte = 0;
    std::from_chars(&text[at + 1], &text[at + 3], byte, 16);
    text.replace(at, 3, 1, static_cast<char>(byte));
  }
  return text;
}

ModelFiles language_model_files(const CheckpointHeader& header, const Architecture& model, DType dtype) {
  const std::string_view type = description_of(model).model_type;
  if ((type == "llama" || type == "gemma3_text") && model.width % model.heads != 0) {
    warn(fmt::format("transformers 5 will not load a {} whose {} heads do not divide its width of {}",
                     type == "llama" ? "Llama" : "Gemma 3", model.heads, model.width));
  }
  if (type == "olmoe" && model.heads * model.head_width != model.width)
    warn("transformers will not load an OLMoE whose heads are not of model.width / model.heads");
  if (model.layer_types == std::vector{LayerType::linear})
    warn("transformers cannot generate with a Qwen3.5 that has no layer of attention");
  ModelFiles files = tokenizer_of(header.model_files);
  for (const char* name : {config_file, generation_config_file}) {
    if (header.model_files.contains(name)) files[name] = header.model_files.at(name);
  }
  add_tokenizers_ids(files, model.vocab_size);
  if (is_multimodal_run(header.model_files)) {
    for (const char* name : processor_files) {
      if (header.model_files.contains(name)) files[name] = header.model_files.at(name);
    }
    replace_config(files, write_multimodal_config(model, dtype, files[config_file]));
    return files;
  }
  files.try_emplace(config_file, "{}");
  const auto dropout = header.deck.find("model.dropout");
  replace_config(files, write_huggingface_config(model, dropout == header.deck.end() ? 0 : std::stod(dropout->second),
                                                 dtype, files[config_file]));
  return files;
}

std::set<std::string> files_of_earlier_export(const fs::path& weights) {
  SafetensorsMetadata metadata;
  try {
    metadata = SafetensorsFile(weights).metadata();
  } catch (const Error&) {
    return {};
  }
  if (!metadata.contains(own_files_key)) return {};
  std::set<std::string> names{weights.filename()};
  std::istringstream list(metadata.at(own_files_key));
  for (std::string name; list >> name;) {
    if (may_be_exported(percent_decoded(name))) names.insert(percent_decoded(name));
  }
  return names;
}

void require_room(const fs::path& folder, const ModelFiles& files, const std::set<std::string>& own) {
  std::vector<std::string> names{single_weights_file, config_file,  generation_config_file,
                                 normalization_file,  network_file, constants_file,
                                 unused_file};
  names.insert(names.end(), rival_files.begin(), rival_files.end());
  for (const auto& [name, contents] : files) names.push_back(name);
  // Parts of two tokenizers in one folder would be read as one.
  if (has_tokenizer(files)) std::ranges::copy(tokenizer_files_in(folder), std::back_inserter(names));
  // Through a link, templates would be written and removed in some other folder.
  if (!fs::is_directory(fs::symlink_status(folder / named_templates_folder)))
    names.emplace_back(named_templates_folder);
  for (const std::string& name : names) {
    if (own.contains(name) || !is_present(folder / name)) continue;
    refuse("{}: holds {}, which is not from a Tessera export of this kind; export to a new or empty folder",
           folder.string(), name);
  }
}

// Qwen3 has biases on all four projections of attention or on none, so the one that Tessera lacks is written as zero.
void add_zero_biases(const Architecture& model, StoredWeights& weights) {
  const auto zeros = [](int64_t /*first*/, std::span<float> values) { std::ranges::fill(values, 0); };
  for (int64_t layer = 0; model.qk_norm && model.qkv_bias && layer < model.layers; ++layer)
    weights[fmt::format("model.layers.{}.self_attn.o_proj.bias", layer)] = {{model.width}, zeros};
}

SafetensorsMetadata metadata_of(const CheckpointHeader& header, const ModelFiles& files) {
  SafetensorsMetadata metadata{{"format", "pt"},
                               {"tessera_version", std::string(version)},
                               {"tessera_step", std::to_string(header.step)},
                               {own_files_key, ""}};
  for (const auto& [name, contents] : files) metadata[own_files_key] += percent_encoded(name) + " ";
  if (stored_model_files(header).contains(byte_tokens_mark)) metadata[byte_tokens_mark] = "true";
  return metadata;
}

struct ExportedFolder {
  ModelFiles files;
  StoredWeights weights;
  const char* weights_file = single_weights_file;
  const char* config = config_file;  // Without it, nothing loads the folder.
};

ExportedFolder whole_model(const fs::path& checkpoint, const CheckpointHeader& header, DType dtype) {
  const Architecture model = architecture_of(header.deck, layer_kinds());
  if (model.family == Family::network) {
    StoredWeights weights = checkpoint_weights(checkpoint);
    ModelFiles files = export_network(model, header, checkpoint, weights);
    return {std::move(files), std::move(weights)};
  }
  if (dtype == DType::bf16 && header.step > 0 && !same_value(header.deck, {}, "model.init_from")) {
    warn("rounding to bf16 can undo much of a short fine-tune; without --dtype the export is exact");
  }
  ExportedFolder exported{language_model_files(header, model, dtype), checkpoint_weights(checkpoint)};
  if (const LoraSettings lora = lora_settings(header.deck); lora.rank > 0)
    merge_adapters(exported.weights, lora.scale(), model.family);
  add_zero_biases(model, exported.weights);
  if (!header.model_files.contains(stacked_experts_mark)) unstack_experts(model, exported.weights);
  restore_multimodal_weights(header.model_files, checkpoint, exported.weights);
  return exported;
}

// The adapter is sound in any case, and its user may have the base elsewhere.
void warn_unless_loadable(const Origin& origin) {
  std::error_code ignored;
  if (fs::is_regular_file(origin.base, ignored)) {
    warn(fmt::format("the adapter's base, {}, is a checkpoint; export that too, and give PEFT the result as the model",
                     origin.base));
  } else if (weights_fingerprint({.init_from = origin.base}) != origin.base_fingerprint) {
    warn(fmt::format("{} no longer holds the adapter's base; give PEFT that model, or export without --adapter",
                     origin.base));
  }
}

ExportedFolder adapter_alone(const fs::path& checkpoint, const CheckpointHeader& header) {
  const std::optional<Adapter> adapter = adapter_in_checkpoint(checkpoint);
  if (!adapter) refuse("--adapter: {} is not from a run with lora.rank, so it has no adapter", checkpoint.string());
  if (header.origin.base.empty()) {
    refuse("--adapter: the run of {} began {}, so no base model fits its adapter; export without --adapter",
           checkpoint.string(), "with model.extend or model.reinitialize, or from random weights");
  }
  warn_unless_loadable(header.origin);
  const Architecture model = architecture_of(header.deck, layer_kinds());
  PeftFiles peft = peft_files(*adapter, checkpoint_weights(checkpoint), model, header.origin.base,
                              is_multimodal_run(header.model_files));
  ModelFiles files = language_model_files(header, model, DType::f32);
  files.erase(config_file);
  files[adapter_config_file] = peft.config;
  return {std::move(files), std::move(peft.tensors), adapter_weights_file, adapter_config_file};
}

}  // namespace

void export_model(const fs::path& checkpoint, const fs::path& folder, const ExportOptions& options) {
  CheckpointHeader header = read_checkpoint_header(checkpoint);
  if (!options.newest.empty()) {
    CheckpointHeader later = read_checkpoint_header(options.newest);
    if (!same_value(header.deck, later.deck, "model.tokenizer")) header.model_files = std::move(later.model_files);
  }
  const ExportedFolder exported =
      options.adapter ? adapter_alone(checkpoint, header) : whole_model(checkpoint, header, options.dtype);
  const ModelFiles& files = exported.files;
  const fs::path weights = folder / exported.weights_file;
  make_directories(folder);
  const std::set<std::string> earlier = files_of_earlier_export(weights);
  require_room(folder, files, earlier);
  try {
    write_safetensors_file(exported.weights, partial_path(weights), options.dtype, metadata_of(header, files));
  } catch (const Error&) {
    std::error_code ignored;
    fs::remove(partial_path(weights), ignored);
    throw;
  }
  // If this is cut off, the folder has no configuration, so nothing loads a mixture; and exporting again completes it.
  for (const std::string& name : earlier) {
    if (name != exported.weights_file) fs::remove(folder / name);
    std::error_code not_empty;
    if (fs::path(name).has_parent_path()) fs::remove((folder / name).parent_path(), not_empty);
  }
  rename_durably(partial_path(weights), weights);
  for (const auto& [name, contents] : files) {
    make_directories((folder / name).parent_path());
    if (name != exported.config) write_file_atomically(folder / name, contents);
  }
  if (files.contains(exported.config)) write_file_atomically(folder / exported.config, files.at(exported.config));
}

}  // namespace tessera
