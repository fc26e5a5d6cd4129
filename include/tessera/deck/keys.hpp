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
  ranges,
  names,
  integer,
  pair,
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
  std::string_view name;  // With its section.
  ValueType type;
  std::string_view fallback;  // As a deck would write it; empty if required. `auto` or `none` here is also a value.
  KeyRole role{};
  std::string_view meaning;
  std::string_view derived;  // How the default follows from other keys, where it does.

  std::string_view section() const { return name.substr(0, name.rfind('.')); }
  std::string_view leaf() const { return name.substr(name.rfind('.') + 1); }
  bool may_be_unset() const { return fallback == "auto" || fallback == "none"; }
};

// Keys of one section are adjacent.
std::span<const Key> deck_keys();
// The keys of [layer.NAME] sections, under that name.
std::span<const Key> layer_keys();
// Both of these.
std::vector<Key> all_keys();
// Null for an unknown name. `layer.head.bias` finds `layer.NAME.bias`.
const Key* find_key(std::string_view name);

struct LayerKey {
  std::string_view leaf;
  std::string_view fallback;  // Empty if required; it may also name an earlier key of the layer.
};

struct LayerKind {
  std::string_view name, meaning;
  std::vector<LayerKey> keys;  // Beside `type` and `inputs`.
  bool joins = false;          // Takes two inputs or more, and not one.
};

// In the order of LayerType.
std::span<const LayerKind> layer_kinds();

// As data.input_shape takes it.
std::string shape_value(const Shape& shape);

std::string_view name_of(ValueKind kind);
std::string_view name_of(KeyRole role);
// "auto or a whole number from 1 to 4096"
std::string describe_values(const Key& key);

// The table for a terminal, and as the reference page shows it.
std::string keys_as_text();
std::string keys_as_markdown();

}  // namespace tessera
