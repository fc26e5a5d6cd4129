#include "names.hpp"

#include <algorithm>
#include <array>

#include "tessera/core/error.hpp"
#include "text.hpp"

namespace tessera::deck {
namespace {

// As axolotl, PEFT and TRL have them.
struct ForeignName {
  std::string_view theirs, ours;
};
constexpr auto names_elsewhere = std::to_array<ForeignName>({{"val_set_size", "data.validation_fraction"},
                                                             {"context_parallel", "parallel.context"},
                                                             {"expert_parallel", "parallel.expert"},
                                                             {"sample_packing", "data.packing"},
                                                             {"early_stopping_patience", "train.patience"},
                                                             {"r", "lora.rank"},
                                                             {"lora_r", "lora.rank"},
                                                             {"lora_alpha", "lora.alpha"},
                                                             {"lora_dropout", "lora.dropout"},
                                                             {"target_modules", "lora.targets"},
                                                             {"lora_target_modules", "lora.targets"},
                                                             {"modules_to_save", "lora.also_train"}});

std::vector<std::string_view> sections() {
  std::vector<std::string_view> names;
  for (const Key& key : deck_keys()) {
    if (names.empty() || names.back() != key.section()) names.push_back(key.section());
  }
  return names;
}

// Of every section if it is empty.
std::vector<std::string_view> leaves(std::string_view section) {
  std::vector<std::string_view> names;
  for (const Key& key : deck_keys()) {
    if (section.empty() || key.section() == section) names.push_back(key.leaf());
  }
  return names;
}

const Key* key_with_leaf(std::string_view leaf) {
  const auto keys = deck_keys();
  const auto found = std::ranges::find(keys, leaf, &Key::leaf);
  return found == keys.end() ? nullptr : &*found;
}

std::string layer_key_advice(std::string_view leaf, std::span<const Key> of_layers) {
  std::vector<std::string_view> names;
  for (const Key& key : of_layers) names.push_back(key.leaf());
  const std::string_view guess = nearest(leaf, names);
  if (guess == leaf)
    return fmt::format("the key is layer.NAME.{0}, written in a deck as '{0}' under [layer.NAME]", leaf);
  return guess.empty() ? "layers have " + join(names, ", ", " and ") : fmt::format("did you mean {}?", guess);
}

}  // namespace

bool is_section(std::string_view name) { return !name.empty() && !leaves(name).empty(); }

std::string key_advice(std::string_view name, std::span<const Key> of_layers) {
  const size_t first_dot = name.find('.');
  const std::string_view section = first_dot == std::string::npos ? "" : nearest(name.substr(0, first_dot), sections());
  const std::string_view leaf = name.substr(name.rfind('.') + 1);
  if (name.starts_with(layer_prefix)) return layer_key_advice(leaf, of_layers);
  if (const Key* key = key_with_leaf(leaf)) {
    return fmt::format("the key is {}, written in a deck as '{}' under [{}]", key->name, leaf, key->section());
  }
  if (const auto known = std::ranges::find(names_elsewhere, leaf, &ForeignName::theirs); known != names_elsewhere.end())
    return fmt::format("did you mean {}?", known->ours);
  // A slip in a key of another section is likelier than a far relative within this one.
  const std::string_view own = nearest(leaf, leaves(section)), any = nearest(leaf, leaves(""));
  const Key* key =
      key_with_leaf(own.empty() || (any.size() == leaf.size() && std::ranges::is_permutation(any, leaf)) ? any : own);
  if (key != nullptr) return fmt::format("did you mean {}?", key->name);
  if (section.empty()) return "`tessera keys` lists the keys";
  return fmt::format("[{}] has {}", section, join(leaves(section), ", ", " and "));
}

void require_section(std::string_view name, const std::string& origin) {
  if (is_section(name)) return;
  if (nearest(name.substr(0, name.find_first_of(". :_")), {"layer"}) == "layer") {
    refuse("{}: unknown section {}; a network's layer is written [layer.NAME]", origin,
           ascii_excerpt(fmt::format("[{}]", name)));
  }
  const std::string_view guess = nearest(name, sections());
  refuse(
      "{}: unknown section {}; {}", origin, ascii_excerpt(fmt::format("[{}]", name)),
      guess.empty() ? "the sections are " + join(sections(), ", ", " and ") : fmt::format("did you mean [{}]?", guess));
}

const Key& require_key(std::string_view name, const std::string& origin, std::span<const Key> of_layers) {
  const Key* key = find_key(name, of_layers);
  if (key == nullptr) refuse("{}: unknown key {}; {}", origin, ascii_excerpt(name), key_advice(name, of_layers));
  return *key;
}

}  // namespace tessera::deck
