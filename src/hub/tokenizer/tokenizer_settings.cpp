#include "tokenizer_settings.hpp"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "../model_files.hpp"
#include "tessera/core/json.hpp"

namespace tessera {
namespace {

using nlohmann::json;

constexpr const char* qwen_tokenizer_class = "Qwen2Tokenizer";

std::string text_member(const json& object, const std::string& key) {
  const json& value = json_member(object, key);
  return value.is_string() ? value.get<std::string>() : "";
}

// transformers gives every qwen2 model Qwen's tokenizer, unless auto_map names code. It runs that code only for those
// who trust it, and otherwise takes tokenizer_class.
void escape_qwen_tokenizer(ModelFiles& files, const std::string& name) {
  if (!std::ranges::all_of(name, [](unsigned char letter) { return std::isalnum(letter) != 0; })) {
    refuse("the model's {}: tokenizer_class is {}, which is not the name of a class", tokenizer_config_file,
           show(name));
  }
  files["tokenization_source.py"] =
      fmt::format("from transformers import {0}\n\n\nclass SourceTokenizer({0}):\n    pass\n", name);
  const json classes = json::array({nullptr, "tokenization_source.SourceTokenizer"});
  set_json_member(files, tokenizer_config_file, "auto_map", {{"AutoTokenizer", classes}});
}

std::string file_of_template(const std::string& name) {
  if (name == "default") return default_template_file;
  std::string file = fmt::format("{}/{}.jinja", named_templates_folder, name);
  if (!is_template_file(file)) refuse("a chat template is called {}, which cannot be a file's name", show(name));
  return file;
}

std::string as_jinja_reads(std::string text) {
  for (size_t at = text.find('\r'); at != std::string::npos; at = text.find('\r', at)) {
    text.replace(at, text.compare(at, 2, "\r\n") == 0 ? 2 : 1, "\n");
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

bool uses_token(const ChatTemplates& templates, const std::string& key) {
  return std::ranges::any_of(templates, [&](const auto& entry) { return entry.second.find(key) != std::string::npos; });
}

// Includes the tokens that only one of the two has.
std::vector<std::string> differing_tokens(const ChatFormat& one, const ChatFormat& other) {
  auto all = one.tokens;
  all.insert(other.tokens.begin(), other.tokens.end());
  std::vector<std::string> keys;
  for (const auto& [key, text] : all) {
    if (!one.tokens.contains(key) || !other.tokens.contains(key) || other.tokens.at(key) != text) keys.push_back(key);
  }
  return keys;
}

void set_templates(ModelFiles& files, const ChatTemplates& templates) {
  const auto same = [](const auto& one, const auto& other) {
    return one.first == other.first && same_template(one.second, other.second);
  };
  if (std::ranges::equal(chat_templates(files), templates, same)) return;
  std::erase_if(files, [](const auto& file) { return is_template_file(file.first); });
  for (const auto& [name, text] : templates) files[file_of_template(name)] = text;
  // Older versions of transformers, and other programs, look only here.
  json config = peek_json(files, tokenizer_config_file);
  if (!config.contains("chat_template")) return;
  json list = json::array();
  for (const auto& [name, text] : templates) list.push_back({{"name", name}, {"template", text}});
  const bool sole = templates.size() == 1 && templates.contains("default");
  set_json_member(files, tokenizer_config_file, "chat_template", sole ? list[0]["template"] : list);
}

}  // namespace

std::string tokenizer_class(const ModelFiles& files) {
  const json model = peek_json(files, config_file), config = peek_json(files, tokenizer_config_file);
  const std::string type = text_member(model, "model_type");
  if (type == "qwen2" && tokenizer_modules(files).empty()) return qwen_tokenizer_class;
  std::string name = text_member(config, "tokenizer_class");
  if (name.empty()) name = text_member(model, "tokenizer_class");
  if (name.ends_with("Fast")) name.resize(name.size() - 4);
  if (!name.empty()) return name == "TokenizersBackend" ? plain_tokenizer_class : name;
  if (type.starts_with("qwen")) return qwen_tokenizer_class;
  const bool only_merges = files.contains("merges.txt") && !files.contains(tokenizer_json_file);
  return type == "gpt2" || (only_merges && type != "llama") ? "GPT2Tokenizer" : plain_tokenizer_class;
}

void replace_config(ModelFiles& files, const std::string& config) {
  const std::string wanted = tokenizer_class(files);
  files[config_file] = config;
  if (!has_tokenizer(files) || tokenizer_class(files) == wanted) return;
  const bool plain = wanted == plain_tokenizer_class;
  if (plain && !files.contains(tokenizer_json_file)) return;  // Nothing says what the other files need.
  const std::string name = plain ? wanted + "Fast" : wanted;
  set_json_member(files, tokenizer_config_file, "tokenizer_class", name);
  if (tokenizer_class(files) != wanted) escape_qwen_tokenizer(files, name);
}

void replace_tokenizer(ModelFiles& files, ModelFiles source) {
  if (files.contains(config_file)) replace_config(source, files.at(config_file));
  for (const auto& [name, contents] : tokenizer_of(files)) files.erase(name);
  files.erase(byte_tokens_mark);
  files.merge(tokenizer_of(source));
}

std::map<std::string, std::string> named_tokens(const ModelFiles& files) {
  json config = peek_json(files, tokenizer_config_file);
  if (!config.contains("added_tokens_decoder")) config.update(peek_json(files, special_tokens_file));
  if (const json more = json_member(config, "extra_special_tokens"); more.is_object()) config.update(more);
  std::map<std::string, std::string> tokens;
  for (const auto& [key, value] : config.items()) {
    const std::string text = value.is_string() ? value.get<std::string>() : text_member(value, "content");
    if (key.ends_with("_token") && !text.empty()) tokens[key] = text;
  }
  return tokens;
}

ChatTemplates chat_templates(const ModelFiles& files) {
  ChatTemplates templates;
  for (const auto& [name, text] : files) {
    if (!is_template_file(name) || !name.ends_with(".jinja")) continue;
    const std::string file = name.substr(name.find('/') + 1);
    templates[name == default_template_file ? "default" : file.substr(0, file.rfind('.'))] = text;
  }
  if (!templates.empty()) return templates;
  const json stated = json_member(peek_json(files, tokenizer_config_file), "chat_template");
  if (stated.is_string()) return {{"default", stated.get<std::string>()}};
  for (const auto& [key, entry] : stated.items()) {
    if (entry.is_string()) templates[key] = entry;
    if (entry.is_object()) templates[text_member(entry, "name")] = text_member(entry, "template");
  }
  return templates;
}

bool same_template(const std::string& one, const std::string& other) {
  return one == other || as_jinja_reads(one) == as_jinja_reads(other);
}

std::string differing_token(const ChatFormat& one, const ChatFormat& other) {
  for (const std::string& key : differing_tokens(one, other)) {
    if (uses_token(one.templates, key)) return key;
  }
  return "";
}

void set_chat_format(ModelFiles& files, const ChatFormat& format) {
  set_templates(files, format.templates);
  for (const std::string& key : differing_tokens(format, {.tokens = named_tokens(files)})) {
    const json token = format.tokens.contains(key) ? json(format.tokens.at(key)) : json();
    // Servers stop at eos_token, whether the template names it or spells it out.
    if (!uses_token(format.templates, key) && (key != "eos_token" || token.is_null())) continue;
    set_json_member(files, tokenizer_config_file, key, token);
    if (peek_json(files, special_tokens_file).contains(key)) set_json_member(files, special_tokens_file, key, token);
  }
}

}  // namespace tessera
