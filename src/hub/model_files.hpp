#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>

#include "tessera/checkpoint/checkpoint.hpp"

// The files of a Hugging Face folder that are kept with the weights, from init_from through checkpoints to export.
namespace tessera {

inline constexpr const char* config_file = "config.json";
inline constexpr const char* generation_config_file = "generation_config.json";
inline constexpr const char* tokenizer_json_file = "tokenizer.json";
inline constexpr const char* tokenizer_config_file = "tokenizer_config.json";
inline constexpr const char* special_tokens_file = "special_tokens_map.json";
inline constexpr const char* sentencepiece_file = "tokenizer.model";
inline constexpr const char* default_template_file = "chat_template.jinja";
inline constexpr const char* named_templates_folder = "additional_chat_templates";
inline constexpr const char* adapter_config_file = "adapter_config.json";

// Stands in for the tokenizer of a model that learnt from raw text. An export has it in the weights' metadata.
inline constexpr const char* byte_tokens_mark = "tessera_byte_tokens";

inline constexpr int64_t largest_config = 16 * MiB;
inline constexpr int64_t largest_model_file = 256 * MiB;

// Weights without a config.json, such as a network's export or a state_dict that PyTorch saved.
inline bool is_bare_weights(const std::filesystem::path& folder) {
  return !std::filesystem::exists(folder / config_file);
}

// Names are relative to the model's folder. These two reject a name that leads out of it.
bool is_template_file(const std::string& name);
bool is_tokenizer_file(const std::string& name);

// The tokenizer files in a folder, by their names alone.
std::set<std::string> tokenizer_files_in(const std::filesystem::path& folder);
// The Python files that auto_map in tokenizer_config.json names.
std::set<std::string> tokenizer_modules(const ModelFiles& files);
bool is_module_name(const std::string& name);

ModelFiles tokenizer_of(const ModelFiles& files);
// A chat template alone does not count.
bool has_tokenizer(const ModelFiles& files);

// An empty object if the file is absent, and also if it is damaged: such a file is copied unchanged.
nlohmann::json peek_json(const ModelFiles& files, const std::string& name);
// Null unless `object` is one, and has the key.
const nlohmann::json& json_member(const nlohmann::json& object, const std::string& key);
bool is_token_id(const nlohmann::json& id);
// Makes the file if it is absent, and leaves its bytes alone if it has the value.
void set_json_member(ModelFiles& files, const std::string& name, const std::string& key, const nlohmann::json& value);

}  // namespace tessera
