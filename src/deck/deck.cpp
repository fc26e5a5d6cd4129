#include "tessera/deck/deck.hpp"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "layers.hpp"
#include "names.hpp"
#include "scanner.hpp"
#include "tessera/core/error.hpp"
#include "text.hpp"
#include "values.hpp"

namespace tessera {
namespace {

// Whether the comment may be the rest of a path, as in `my file #2.txt`.
bool may_be_cut_short(const deck::Assignment& line) {
  const ValueKind kind = find_key(line.key)->type.kind;
  if ((kind != ValueKind::path && kind != ValueKind::paths) || deck::is_quote(line.value.back())) return false;
  const size_t text = line.comment.find_first_not_of("#;");
  if (text == std::string::npos) return false;
  const std::string_view rest = std::string_view(line.comment).substr(text);
  return deck::trim(rest) == rest;
}

}  // namespace

Deck Deck::read(const std::filesystem::path& file, std::span<const std::string> overrides, LayerKinds kinds) {
  if (std::error_code ignored; std::filesystem::is_directory(file / "checkpoints", ignored))
    refuse("{0}: is a run directory; give the run's deck, with run.directory={0}", file.string());
  std::ifstream stream(file, std::ios::binary);
  std::string text(deck::largest_deck + 1, '\0');
  stream.read(text.data(), std::ssize(text));
  if (!stream.is_open() || stream.bad()) {
    refuse("{}: cannot read the deck: {}", file.string(), std::generic_category().message(errno));
  }
  text.resize(stream.gcount());
  return parse(text, file, overrides, kinds);
}

Deck Deck::parse(const std::string& text, const std::filesystem::path& file, std::span<const std::string> overrides,
                 LayerKinds kinds) {
  Deck result;
  result.file_ = file;
  result.layer_kinds_ = kinds;
  auto& entries = result.entries_;
  const std::vector<Key> of_layers = layer_keys(kinds);
  const auto entry_of = [&](const deck::Assignment& line) {
    const Key& key = deck::require_key(line.key, line.origin, of_layers);
    if (line.key.starts_with(deck::layer_prefix)) return Entry{line.value, line.origin};  // read_layers checks it.
    return Entry{deck::canonical_value(key, line.value, line.origin, of_layers), line.origin};
  };
  const deck::ScannedDeck scanned = deck::scan_deck(text, file.string(), of_layers);
  const std::vector<std::string> layers = deck::layer_names(scanned.layers);
  if (!layers.empty()) entries[deck::layer_order] = {deck::order_value(layers), scanned.layers.front().origin};
  for (const deck::Assignment& line : scanned.assignments) {
    const auto [first, fresh] = entries.emplace(line.key, entry_of(line));
    if (!fresh) refuse("{}: {} is repeated; it is first set at {}", line.origin, first->first, first->second.origin);
    if (line.key.starts_with(deck::layer_prefix) || !may_be_cut_short(line)) continue;
    first->second.doubtful_comment = line.comment;
    const std::string last_path(deck::trim(std::string_view(line.value).substr(line.value.rfind(',') + 1)));
    first->second.path_with_comment = last_path + " " + line.comment;
  }
  for (const std::string& word : overrides) {
    const deck::Assignment line = deck::scan_override(word);
    const std::string& name = line.key;
    const Entry& entry = entries[name] = entry_of(line);
    if ((name == "train.steps" || name == "train.epochs") && entry.value != "none") {
      const std::string other = name == "train.steps" ? "train.epochs" : "train.steps";
      if (result.origin(other) != deck::command_line) entries.erase(other);
    }
  }
  const auto gives_type = [](const deck::Assignment& line) {
    return line.key.starts_with(deck::layer_prefix) && line.key.ends_with(".type");
  };
  if (result.has("model.init_from") && std::ranges::none_of(scanned.assignments, gives_type)) {
    entries.erase(deck::layer_order);
  } else {
    for (const auto& [name, entry] : entries) {
      if (deck::is_layer_key(name)) deck::require_layer(name, layers, entry.origin, "the deck");
    }
  }
  // Checked now, so that an error comes before any data file is opened, and can name the line of the layer's heading.
  deck::read_layers(result.written(), kinds, [&](const std::string& key) {
    const auto heading = std::ranges::find(scanned.layers, key.substr(0, key.rfind('.')), &deck::IniLine::section);
    return entries.contains(key) || heading == scanned.layers.end() ? result.origin(key) : heading->origin;
  });
  result.supply("run.directory", ("runs" / file.stem()).string(), file.string());
  return result;
}

void Deck::supply(const std::string& key, const std::string& value, const std::string& origin) {
  if (!has(key)) entries_[key] = {deck::canonical_value(deck::require_key(key, origin), value, origin), origin};
}

void Deck::replace_default(const std::string& key, const std::string& value, const std::string& origin) {
  entries_.try_emplace(key, Entry{deck::canonical_value(deck::require_key(key, origin), value, origin), origin});
}

void Deck::adopt_layers(const DeckValues& source, const std::string& source_name) {
  const deck::Origin origin_of = [&](const std::string& key) { return sets(key) ? origin(key) : source_name; };
  const DeckValues layers = deck::amended_layers(source, source_name, written(), origin_of);
  deck::read_layers(layers, layer_kinds_, origin_of);
  for (const auto& [key, value] : layers) entries_.try_emplace(key, Entry{value, source_name});
  supply("model.family", "network", source_name);
  for (const char* key : {"model.norm_epsilon", "model.fixed_grid", "model.loss"}) {
    if (source.contains(key)) replace_default(key, source.at(key), source_name);
  }
}

void Deck::inherit(const DeckValues& stored, const std::string& origin) {
  const Architecture model = architecture_of(stored, layer_kinds_);
  if (model.family == Family::network) return;
  // Its default follows data.sequence_length, which may change where the architecture may not.
  supply("model.context_length", std::to_string(model.context_length), origin);
  // These decide which tensors the checkpoint has and what they mean. They may have come from model.init_from's
  // adapter.
  for (const char* key :
       {"lora.rank", "lora.alpha", "lora.dropout", "lora.rslora", "lora.targets", "lora.also_train"}) {
    if (lora_settings(stored).rank > 0) replace_default(key, stored.at(key), origin);
  }
  // These may have come from the config.json of model.init_from.
  for (const char* key : {"model.init_std", "model.balance_weight", "model.padding_token"}) {
    if (has("model.init_from") && stored.contains(key)) replace_default(key, stored.at(key), origin);
  }
  // Versions before this key existed always packed as a stream.
  const auto packing = stored.find("data.packing");
  const bool pairs = deck::Values(written()).text("train.objective") == "dpo";
  if (!pairs && (packing == stored.end() || packing->second == "stream")) supply("data.packing", "stream", origin);
}

std::vector<std::string> Deck::comment_warnings() const {
  std::vector<std::string> sentences;
  for (const auto& [key, entry] : entries_) {
    if (entry.doubtful_comment.empty()) continue;
    if (std::error_code ignored; std::filesystem::exists(entry.path_with_comment, ignored)) {
      refuse("{}: {} would be read as a comment, but {} exists; put the path that you mean for {} in quotes",
             entry.origin, deck::excerpt(entry.doubtful_comment), entry.path_with_comment, key);
    }
    sentences.push_back(
        fmt::format("{}: {} is read as a comment, so {} is {}. If it is part of the path, put the path in quotes; if "
                    "not, put a space after the {}",
                    entry.origin, deck::excerpt(entry.doubtful_comment), key, deck::excerpt(entry.value),
                    entry.doubtful_comment.front()));
  }
  return sentences;
}

bool Deck::has(const std::string& key) const { return deck::Values(written()).has(key); }

bool Deck::overrides(const std::string& key) const { return origin(key) == deck::command_line; }

bool Deck::is_network() const {
  return has("model.family") ? entries_.at("model.family").value == "network" : lists_layers();
}

bool Deck::lists_layers() const { return entries_.contains(deck::layer_order); }

bool Deck::amends_layers() const {
  return !lists_layers() &&
         std::ranges::any_of(entries_, [](const auto& own) { return deck::is_layer_key(own.first); });
}

DeckValues Deck::written() const {
  DeckValues values;
  for (const auto& [key, entry] : entries_) values[key] = entry.value;
  return values;
}

std::string Deck::origin(const std::string& key) const {
  const auto found = entries_.find(key);
  return found == entries_.end() ? file_.string() : found->second.origin;
}

}  // namespace tessera
