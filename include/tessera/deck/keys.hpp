#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tessera/core/shape.hpp"

// The one table of deck keys, behind parsing, validation, restarts, `tessera keys` and the reference page.
namespace tessera {

enum class ValueKind : uint8_t {
  boolean,
  count,
  seed,
  real,
  size,
  duration,
  keyword,
  path,
  paths,
  keys,
  counts,
  reals,
  ranges,
  names,
  integer,
  integers,
  per_axis,
  shape
};

struct ValueType {
  ValueKind kind{};
  double minimum = 0, maximum = 0;
  bool above_minimum = false, below_maximum = false;  // The bound itself is excluded.
  std::vector<std::string_view> keywords;
  std::vector<int> enumerators;  // What each keyword stands for, if Settings has an enumeration for it.

  template <class Enum>
  Enum enumerator(std::string_view keyword) const {
    return static_cast<Enum>(enumerators.at(std::ranges::find(keywords, keyword) - keywords.begin()));
  }
  std::string_view keyword_for(auto value) const {
    return keywords.at(std::ranges::find(enumerators, static_cast<int>(value)) - enumerators.begin());
  }
};

// What a restart may do with a key: never change it, change it if run.allow_change names it, or change it at will.
enum class KeyRole : uint8_t { architecture, mathematics, free };

struct Key {
  std::string name;  // With its section.
  ValueType type;
  std::string_view fallback;  // As a deck would write it; empty if required. `auto` or `none` here is also a value.
  KeyRole role{};
  std::string_view meaning;
  std::string_view derived;  // How the default follows from other keys, where it does.

  std::string_view section() const { return std::string_view(name).substr(0, name.rfind('.')); }
  std::string_view leaf() const { return std::string_view(name).substr(name.rfind('.') + 1); }
  bool may_be_unset() const { return fallback == "auto" || fallback == "none"; }
};

// Keys of one section are adjacent.
std::span<const Key> deck_keys();

// What a deck may say of one type of layer. The table is in models/, beside the code that builds each type, so whoever
// reads a deck passes it in.
struct LayerKind {
  std::string_view name, meaning;
  std::vector<Key> keys;  // Beside `type` and `inputs`. A default may name an earlier one of them.
  enum class Inputs : uint8_t { one, none, two, several };
  Inputs inputs{};
};
using LayerKinds = std::span<const LayerKind>;

// The keys that any [layer.NAME] section may have, under that name. One that types share is listed as the first has it.
std::vector<Key> layer_keys(LayerKinds kinds);
// deck_keys, and then those.
std::vector<Key> all_keys(LayerKinds kinds);
// Null for an unknown name. `layer.head.bias` finds `layer.NAME.bias` among `of_layers`.
const Key* find_key(std::string_view name, std::span<const Key> of_layers = {});

// The items of a canonical list of names, without their quotes.
std::vector<std::string> names_in(const std::string& value);
// As data.input_shape takes it.
std::string shape_value(const Shape& shape);

std::string_view name_of(ValueKind kind);
std::string_view name_of(KeyRole role);
// "auto or a whole number from 1 to 4096"
std::string describe_values(const Key& key);

// The table for a terminal, and as the reference page shows it.
std::string keys_as_text(LayerKinds kinds);
std::string keys_as_markdown(LayerKinds kinds);

}  // namespace tessera
