#pragma once

#include <span>
#include <string>
#include <vector>

#include "scanner.hpp"
#include "values.hpp"

// A network's [layer.NAME] sections, between keys and typed layers.
namespace tessera::deck {

// Values are sorted by key, so the layers' order is a value of its own. No deck can write this key.
inline constexpr const char* layer_order = "layer.order";
std::string order_value(const std::vector<std::string>& names);

// Refuses a name that is repeated, reserved or unfit for a tensor.
std::vector<std::string> layer_names(std::span<const IniLine> headings);
bool is_layer_key(const std::string& key);
// Refuses a key of any layer but these, which are `owner`'s.
void require_layer(const std::string& key, const std::vector<std::string>& names, const std::string& origin,
                   const std::string& owner);
// The source's layers, with the values that `amendments` has for them. One that changes its type keeps only its inputs.
DeckValues amended_layers(const DeckValues& source, const std::string& source_name, const DeckValues& amendments,
                          const Origin& origin);

// Takes values as they were written, and fills in the defaults. Refuses a bad value, a key that is missing or belongs
// to another type, and inputs that are not earlier layers.
std::vector<Layer> read_layers(const DeckValues& values, LayerKinds kinds, const Origin& origin);
// The reverse, with every default written.
DeckValues spell_layers(std::span<const Layer> layers);

struct Difference {
  std::string key, before, after;
};

// Between two results of spell_layers. If the lists of layers differ, that is the only difference returned.
std::vector<Difference> layer_differences(const DeckValues& before, const DeckValues& after,
                                          std::span<const Key> of_layers);

}  // namespace tessera::deck
