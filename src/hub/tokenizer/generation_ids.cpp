#include "generation_ids.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "../model_files.hpp"
#include "tokenizer_settings.hpp"
#include "vocabulary.hpp"

namespace tessera {
namespace {

using nlohmann::json;
using Ids = std::vector<int64_t>;

constexpr const char* start_id_key = "bos_token_id";
constexpr const char* stop_id_key = "eos_token_id";
constexpr std::array id_keys{start_id_key, stop_id_key, "pad_token_id"};

// The value is one id or a list.
Ids ids_in(const ModelFiles& files, const char* name, const char* key) {
  const json config = peek_json(files, name);
  const json& own = json_member(config, key);
  Ids ids;
  for (const json& id : own.is_null() ? json_member(json_member(config, "text_config"), key) : own) {
    if (is_token_id(id)) ids.push_back(id.get<int64_t>());
  }
  return ids;
}

void set_ids(ModelFiles& files, const char* name, const char* key, const Ids& ids) {
  if (ids == ids_in(files, name, key)) return;
  set_json_member(files, name, key, ids.size() > 1 ? json(ids) : (ids.empty() ? json() : json(ids.front())));
}

// New ones come first, for programs that take only one.
Ids with_new_ids(const Ids& ids, std::span<const int64_t> more) {
  Ids all;
  for (const int64_t id : more) {
    if (std::ranges::count(ids, id) + std::ranges::count(all, id) == 0) all.push_back(id);
  }
  all.insert(all.end(), ids.begin(), ids.end());
  return all;
}

// Files that cannot be parsed are copied unchanged; only a token file's record needs their contents.
Vocabulary vocabulary_if_readable(const ModelFiles& files) {
  try {
    return {files, ""};
  } catch (const Error&) {
    return {{}, ""};
  }
}

}  // namespace

void add_stop_tokens(ModelFiles& files, std::span<const int64_t> stops) {
  if (stops.empty()) return;
  const Ids models = ids_in(files, config_file, stop_id_key);
  set_ids(files, config_file, stop_id_key, with_new_ids(models, stops));
  // Where this file exists, transformers takes nothing from config.json.
  if (!files.contains(generation_config_file)) return;
  // One that cannot be parsed is copied unchanged, unless that would lose a stop token.
  if (!json::accept(files.at(generation_config_file)) && with_new_ids(models, stops) == models) return;
  const Ids own = ids_in(files, generation_config_file, stop_id_key);
  set_ids(files, generation_config_file, stop_id_key, with_new_ids(own.empty() ? models : own, stops));
}

void complete_generation_config(ModelFiles& files) {
  if (files.contains(generation_config_file)) return;
  for (const char* key : id_keys) set_ids(files, generation_config_file, key, ids_in(files, config_file, key));
}

void follow_new_tokenizer(ModelFiles& files, const ModelFiles& before, const ModelFiles& source) {
  const Vocabulary then = vocabulary_if_readable(before), now = vocabulary_if_readable(files);
  for (const char* name : {config_file, generation_config_file}) {
    for (const char* key : id_keys) {
      Ids ids = ids_in(files, name, key);
      const auto moved = [&](int64_t id) {
        return now.is_whole() && then.token(id) && then.token(id) != now.token(id);
      };
      if (std::erase_if(ids, moved) > 0)
        set_ids(files, name, key, ids.empty() ? ids_in(source, config_file, key) : ids);
    }
  }
  const Ids stops = ids_in(source, generation_config_file, stop_id_key);
  add_stop_tokens(files, stops.empty() ? ids_in(source, config_file, stop_id_key) : stops);
}

void add_tokenizers_ids(ModelFiles& files, int64_t vocab_size) {
  const auto named = named_tokens(files);
  if (named.empty()) return;
  const Vocabulary vocabulary = vocabulary_if_readable(files);
  const auto id_named = [&](const char* key) {
    const int64_t id = named.contains(key) ? vocabulary.id_of(named.at(key)).value_or(vocab_size) : vocab_size;
    return id < vocab_size ? Ids{id} : Ids{};
  };
  add_stop_tokens(files, id_named("eos_token"));
  if (ids_in(files, config_file, start_id_key).empty())
    set_ids(files, config_file, start_id_key, id_named("bos_token"));
}

}  // namespace tessera
