#include "vocabulary.hpp"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>
#include <sstream>
#include <unordered_map>

#include "../model_files.hpp"
#include "tessera/core/ascii.hpp"
#include "tessera/core/json.hpp"
#include "tokenizer_settings.hpp"

namespace tessera {
namespace {

using nlohmann::json;
using TokenTexts = std::map<int64_t, std::string>;

std::string utf8_of(int code) {
  if (code < 0x80) return {static_cast<char>(code)};
  return {static_cast<char>(0xc0 | code >> 6), static_cast<char>(0x80 | (code & 0x3f))};
}

// Byte-level BPE keeps the printable bytes of Latin-1, and numbers the others from 256.
std::string byte_level_letter(int byte) {
  if (byte <= ' ') return utf8_of(256 + byte);
  if (byte >= 0x7f && byte <= 0xa0) return utf8_of(byte + 162);
  return utf8_of(byte == 0xad ? 323 : byte);
}

// Such as <|reserved_special_token_7|> and <unused12>, which a sibling model may have put to use.
bool is_in_reserve(std::string token) {
  if (!token.starts_with('<') && !token.starts_with('[')) return false;
  token = lower_case(token);
  constexpr std::array words{"reserved", "unused", "extra_", "control_", "dummy", "placeholder", "special_"};
  return std::ranges::any_of(words, [&](const char* word) { return token.find(word) != std::string::npos; });
}

std::string shown_token(const std::string& token) {
  return json(token.substr(0, 60)).dump(-1, ' ', false, json::error_handler_t::replace);
}

// An object of tokens and their ids, or Unigram's list of tokens and their scores.
TokenTexts tokens_listed_in(const json& list) {
  TokenTexts tokens;
  for (const auto& item : list.items()) {
    const json& value = item.value();
    if (list.is_object() && is_token_id(value)) tokens[value.get<int64_t>()] = item.key();
    if (value.is_array() && !value.empty() && value[0].is_string()) tokens.emplace(tokens.size(), value[0]);
  }
  return tokens;
}

std::optional<uint64_t> take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(bytes.front());
    bytes.remove_prefix(1);
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  return std::nullopt;
}

// Field 1 of a protocol buffer, if that comes next and holds bytes.
std::optional<std::string_view> take_first_field(std::string_view& bytes) {
  if (take_varint(bytes) != 0x0aU) return std::nullopt;
  const uint64_t length = take_varint(bytes).value_or(UINT64_MAX);
  if (length > bytes.size()) return std::nullopt;
  return std::exchange(bytes, bytes.substr(length)).substr(0, length);
}

// A SentencePiece model starts with its pieces, and each piece with its text.
TokenTexts sentencepiece_tokens(std::string_view model) {
  TokenTexts tokens;
  while (auto piece = take_first_field(model)) {
    const auto text = take_first_field(*piece);
    if (!text) return {};
    tokens.emplace(tokens.size(), *text);
  }
  return tokens;
}

TokenTexts tokens_by_line(const std::string& text) {
  TokenTexts tokens;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) tokens.emplace(tokens.size(), line.substr(0, line.find('\r')));
  return tokens;
}

// A merge is "a b" in older files and ["a", "b"] in newer ones.
uint64_t hash_of_merges(const json& merges) {
  uint64_t hash = 0;
  for (const json& merge : merges) {
    std::string text;
    for (const json& part : merge) text += (part.is_string() ? part.get<std::string>() : "") + " ";
    hash = XXH64(text.data(), text.size(), hash);
  }
  return hash;
}

std::string frame_of(const json& processor) {
  std::string frame;
  for (const json& inner : json_member(processor, "processors")) frame += frame_of(inner);
  const json& single = json_member(processor, "single");
  if (single.size() > 1) frame += single.dump();
  return frame;
}

// Saving a tokenizer again writes out the settings that it had left to their defaults.
bool agree_where_both_speak(const json& one, const json& other) {
  if (one.is_array() && other.is_array()) return std::ranges::equal(one, other, agree_where_both_speak);
  if (!one.is_object() || !other.is_object()) return one == other;
  for (const auto& [key, value] : one.items()) {
    if (key != "trim_offsets" && other.contains(key) && !agree_where_both_speak(value, other[key])) return false;
  }
  return true;
}

// transformers prefers the newest of the versions that tokenizer_config.json lists.
std::string tokenizer_json_in_use(const ModelFiles& files, const json& config) {
  std::string newest;
  for (const json& name : json_member(config, "fast_tokenizer_files")) {
    if (name.is_string() && files.contains(name)) newest = std::max(newest, name.get<std::string>());
  }
  return newest.empty() ? tokenizer_json_file : newest;
}

TokenTexts decoder_tokens(const json& decoder) {
  TokenTexts tokens;
  for (const auto& [key, entry] : decoder.items()) {
    int32_t id = -1;
    std::from_chars(key.data(), key.data() + key.size(), id);
    if (id >= 0 && json_member(entry, "content").is_string()) tokens[id] = entry["content"];
  }
  return tokens;
}

}  // namespace

Vocabulary::Vocabulary(const ModelFiles& files, const std::string& owner) : class_(tokenizer_class(files)) {
  const json config = peek_json(files, tokenizer_config_file);
  const std::string full = tokenizer_json_in_use(files, config);
  TokenTexts added = tokens_listed_in(peek_json(files, "added_tokens.json")), ordinary;
  if (config.contains("added_tokens_decoder")) added = decoder_tokens(config["added_tokens_decoder"]);
  bool pieces = false;
  if (files.contains(full)) {
    read_tokenizer_json(files.at(full), owner + ": " + full, added);
  } else if (files.contains("vocab.json")) {
    ordinary = tokens_listed_in(parse_json_object(files.at("vocab.json"), owner + ": vocab.json"));
  } else if (files.contains("vocab.txt")) {
    ordinary = tokens_by_line(files.at("vocab.txt"));
  } else if (files.contains(sentencepiece_file)) {
    ordinary = sentencepiece_tokens(files.at(sentencepiece_file));
    pieces = true;
  }
  for (auto& [id, text] : ordinary) tokens_[id] = {std::move(text)};
  whole_ = !tokens_.empty();
  add_tokens(added, pieces || !whole_);
  if (const auto model = files.find(sentencepiece_file); model != files.end()) {
    sentencepiece_ = XXH64(model->second.data(), model->second.size(), 0);
  }
  if (class_ != plain_tokenizer_class || json_member(config, "fix_mistral_regex") == true) stages_.clear();
  json options = json::object();
  for (const char* key : {"add_prefix_space", "legacy", "do_lower_case", "split_special_tokens"}) {
    if (json_member(config, key).is_boolean()) options[key] = config[key];
  }
  options_ = options.dump();
}

void Vocabulary::read_tokenizer_json(const std::string& text, const std::string& where, TokenTexts& added) {
  const json tokenizer = parse_json_object(text, where);
  const json& model = json_member(tokenizer, "model");
  for (auto& [id, token] : tokens_listed_in(json_member(model, "vocab"))) tokens_[id] = {std::move(token)};
  for (const json& entry : json_member(tokenizer, "added_tokens")) {
    if (is_token_id(json_member(entry, "id")) && json_member(entry, "content").is_string()) {
      added[entry["id"].get<int64_t>()] = entry["content"];
    }
  }
  if (model.contains("merges")) merges_ = hash_of_merges(model["merges"]);
  stages_ = json::array({json_member(tokenizer, "normalizer"), json_member(tokenizer, "pre_tokenizer")}).dump();
  frame_ = frame_of(json_member(tokenizer, "post_processor"));
}

// The tokenizers library keeps only the order of added tokens, and numbers the new ones itself.
void Vocabulary::add_tokens(const TokenTexts& added, bool at_their_ids) {
  std::unordered_map<std::string, int64_t> ids;
  for (const auto& [id, token] : tokens_) ids[token.text] = id;
  int64_t next = std::ssize(tokens_);
  for (const auto& [stated, text] : added) {
    const int64_t id = ids.try_emplace(text, at_their_ids ? stated : next).first->second;
    next = std::max(next, id + 1);
    tokens_[id] = {text, true};
  }
}

bool Vocabulary::is_bytes() const {
  const auto fits = [](const auto& entry) {
    const auto& [id, token] = entry;
    if (id > 255 || token.added) return token.added && (id > 255 || id < ' ' || token.text.size() == 1);
    const auto byte = static_cast<int>(id);
    return token.text == byte_level_letter(byte) || token.text == utf8_of(byte) ||
           token.text == fmt::format("<0x{:02X}>", byte);
  };
  return whole_ && tokens_.contains('z') && std::ranges::all_of(tokens_, fits);
}

std::optional<std::string> Vocabulary::token(int64_t id) const {
  if (!tokens_.contains(id)) return std::nullopt;
  return tokens_.at(id).text;
}

std::optional<int64_t> Vocabulary::id_of(const std::string& token) const {
  for (const auto& [id, entry] : tokens_) {
    if (entry.text == token) return id;
  }
  return std::nullopt;
}

std::optional<std::string> Vocabulary::conflict_with(const Vocabulary& other) const {
  for (const auto& [id, token] : tokens_) {
    const auto theirs = other.token(id);
    if (theirs && *theirs != token.text && !is_in_reserve(*theirs) && !is_in_reserve(token.text)) {
      return fmt::format("id {} is {}, not {}", id, shown_token(token.text), shown_token(*theirs));
    }
    if (!theirs && !token.added && other.whole_) {
      return fmt::format("id {} is {}, not unused", id, shown_token(token.text));
    }
  }
  for (const auto& [id, token] : other.tokens_) {
    if (whole_ && !token.added && !tokens_.contains(id)) {
      return fmt::format("id {} is unused, not {}", id, shown_token(token.text));
    }
  }
  if (!(whole_ && other.whole_) && sentencepiece_ && other.sentencepiece_ && sentencepiece_ != other.sentencepiece_) {
    return fmt::format("{} is another", sentencepiece_file);
  }
  if (!cuts_text_as(other)) return "the tokens are the same, but text is normalised or cut into them otherwise";
  return std::nullopt;
}

bool Vocabulary::cuts_text_as(const Vocabulary& other) const {
  if (merges_ && other.merges_ && merges_ != other.merges_) return false;
  return stages_.empty() || other.stages_.empty() ||
         agree_where_both_speak(json::parse(stages_), json::parse(other.stages_));
}

bool Vocabulary::covers(const Vocabulary& other) const {
  return std::ranges::all_of(other.tokens_, [&](const auto& entry) {
    return token(entry.first) == entry.second.text || is_in_reserve(entry.second.text);
  });
}

bool Vocabulary::frames_text_as(const Vocabulary& other) const {
  return class_ == other.class_ && frame_ == other.frame_ &&
         agree_where_both_speak(json::parse(options_), json::parse(other.options_));
}

}  // namespace tessera
