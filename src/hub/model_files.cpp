#include "model_files.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "tessera/core/json.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr std::array template_patterns{default_template_file, "chat_template.json",
                                       "additional_chat_templates/*.jinja"};

constexpr std::array vocabulary_patterns{
    tokenizer_json_file,    "tokenizer.[0-9]*.json", tokenizer_config_file, special_tokens_file, "added_tokens.json",
    sentencepiece_file,     "tokenizer.model.v*",    "vocab.json",          "merges.txt",        "vocab.txt",
    "sentencepiece*.model", "spiece.model",          "tekken.json",         "tiktoken.model",    "*.tiktoken",
    "tokenization_*.py"};

bool matches_any(std::span<const char* const> patterns, const std::string& name) {
  if (name.find('\0') != std::string::npos) return false;
  return std::ranges::any_of(patterns,
                             [&](const char* pattern) { return fnmatch(pattern, name.c_str(), FNM_PATHNAME) == 0; });
}

}  // namespace

bool is_template_file(const std::string& name) { return matches_any(template_patterns, name); }

bool is_tokenizer_file(const std::string& name) {
  return is_template_file(name) || matches_any(vocabulary_patterns, name);
}

bool is_module_name(const std::string& name) { return matches_any(std::array{"*.py"}, name); }

std::set<std::string> tokenizer_files_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::path part : {"", named_templates_folder}) {
    std::error_code error;
    if (!fs::is_directory(folder / part, error)) continue;
    const fs::directory_iterator entries(folder / part, error);
    if (error) refuse("{}: cannot be listed: {}", (folder / part).string(), error.message());
    for (const fs::directory_entry& entry : entries) {
      const std::string name = part / entry.path().filename();
      if (is_tokenizer_file(name)) names.insert(name);
    }
  }
  return names;
}

std::set<std::string> tokenizer_modules(const ModelFiles& files) {
  const json config = peek_json(files, tokenizer_config_file);
  const json& map = json_member(config, "auto_map");
  std::set<std::string> names;
  for (const json& entry : map.is_array() ? map : json_member(map, "AutoTokenizer")) {
    if (!entry.is_string()) continue;
    const auto reference = entry.get<std::string>();
    const std::string name = reference.substr(0, reference.rfind('.')) + ".py";
    if (is_module_name(name)) names.insert(name);
  }
  return names;
}

ModelFiles tokenizer_of(const ModelFiles& files) {
  const std::set<std::string> modules = tokenizer_modules(files);
  ModelFiles found;
  for (const auto& [name, contents] : files) {
    if (is_tokenizer_file(name) || modules.contains(name)) found[name] = contents;
  }
  return found;
}

bool has_tokenizer(const ModelFiles& files) {
  return std::ranges::any_of(files, [](const auto& file) { return matches_any(vocabulary_patterns, file.first); });
}

json peek_json(const ModelFiles& files, const std::string& name) {
  try {
    return files.contains(name) ? parse_json_object(files.at(name), name) : json::object();
  } catch (const Error&) {
    return json::object();
  }
}

const json& json_member(const json& object, const std::string& key) {
  static const json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

bool is_token_id(const json& id) { return id.is_number_unsigned() && id <= INT32_MAX; }

void set_json_member(ModelFiles& files, const std::string& name, const std::string& key, const json& value) {
  json object = files.contains(name) ? parse_json_object(files.at(name), "the model's " + name) : json::object();
  if (object.contains(key) && object[key] == value) return;
  object[key] = value;
  files[name] = object.dump(2) + "\n";
}

}  // namespace tessera
