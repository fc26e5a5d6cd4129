#include "layers.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <sstream>

#include "names.hpp"
#include "quantities.hpp"
#include "tessera/core/error.hpp"
#include "text.hpp"

namespace tessera::deck {
namespace {

constexpr size_t most_layers = 4096;
constexpr size_t longest_name = 100;

std::string key_of(const std::string& layer, std::string_view leaf) {
  return fmt::format("{}{}.{}", layer_prefix, layer, leaf);
}

// `text` is canonical.
Attribute attribute_of(const Key& key, const std::string& text) {
  using enum ValueKind;
  const ValueKind kind = key.type.kind;
  if (key.may_be_unset() && text == key.fallback) return text;
  if (kind == boolean) return text == "true";
  if (kind == count || kind == integer) return int64_t{std::stoll(text)};
  if (kind == real) return parse_real(text).value_or(0);
  if (kind == reals) {
    std::vector<double> numbers;
    for (const std::string& item : list_items(key, text)) numbers.push_back(parse_real(item).value_or(0));
    return numbers;
  }
  if (kind != per_axis && kind != counts && kind != integers) return text;
  std::vector<int64_t> numbers;
  for (const std::string& item : list_items(key, text)) numbers.push_back(std::stoll(item));
  return numbers;
}

std::string spell(const auto& attribute) { return fmt::format("{}", attribute); }
template <class Number>
std::string spell(const std::vector<Number>& list) {
  return fmt::format("{}", fmt::join(list, ", "));
}

std::string layer_in(const std::string& key) { return key.substr(0, key.rfind('.')).substr(layer_prefix.size()); }

// "3, 3" as "3".
std::string without_repeats(const Key& key, const std::string& value) {
  if (key.type.kind != ValueKind::per_axis) return value;
  const std::vector<std::string> items = list_items(key, value);
  return std::ranges::count(items, items.front()) == std::ssize(items) ? items.front() : value;
}

std::string advice_on_name(const std::string& name, const std::vector<std::string>& names) {
  const std::string_view guess = nearest(name, {names.begin(), names.end()});
  return guess.empty() ? "" : fmt::format("; did you mean {}?", guess);
}

std::vector<std::string> split_names(const std::string& text) {
  std::vector<std::string> names;
  std::istringstream list(text);
  for (std::string name; std::getline(list, name, ',');) names.emplace_back(trim(name));
  return names;
}

std::vector<std::string> ordered_names(const DeckValues& values) {
  return split_names(values.contains(layer_order) ? values.at(layer_order) : "");
}

// Reads one [layer.NAME] section. Its type decides which keys it has, and what values they take.
class LayerReader {
 public:
  LayerReader(const std::string& name, const DeckValues& values, std::span<const Key> of_layers, const Origin& origin)
      : name_(name), values_(values), of_layers_(of_layers), origin_(origin) {}

  // `earlier` starts with `input`.
  Layer read(LayerKinds kinds, const std::vector<std::string>& earlier) const {
    const Key type = own(*find_key("layer.NAME.type", of_layers_));
    if (!values_.contains(type.name))
      refuse("{}: {} is missing; it is {}", origin_(type.name), type.name, describe_values(type));
    const LayerKind& kind = *std::ranges::find(kinds, value(type), &LayerKind::name);
    refuse_other_keys(kind);
    Layer layer{.name = name_, .type = std::string(kind.name), .origin = origin_(type.name)};
    for (const Key& key : kind.keys) layer.attributes[std::string(key.leaf())] = read_attribute(own(key), layer);
    layer.inputs = read_inputs(kind, earlier);
    return layer;
  }

 private:
  // The key under this layer's name.
  Key own(Key key) const {
    key.name = key_of(name_, key.leaf());
    return key;
  }

  std::string value(const Key& key) const {
    return canonical_value(key, values_.contains(key.name) ? values_.at(key.name) : key.fallback, origin_(key.name));
  }

  void refuse_other_keys(const LayerKind& kind) const {
    std::vector<std::string_view> leaves{"type", "inputs"};
    for (const Key& key : kind.keys) leaves.push_back(key.leaf());
    for (const Key& other : of_layers_) {
      const std::string key = key_of(name_, other.leaf());
      if (!values_.contains(key) || std::ranges::count(leaves, other.leaf()) > 0) continue;
      refuse("{}: unknown key {} for a layer of type {}, which has {}", origin_(key), key, kind.name,
             join(leaves, ", ", " and "));
    }
  }

  Attribute read_attribute(const Key& key, const Layer& layer) const {
    if (!values_.contains(key.name)) {
      if (key.fallback.empty()) {
        refuse("{}: {} is missing; a layer of type {} needs {}", origin_(key.name), key.name, layer.type,
               describe_values(key));
      }
      if (const auto earlier = layer.attributes.find(std::string(key.fallback)); earlier != layer.attributes.end())
        return earlier->second;
    }
    return attribute_of(key, value(key));
  }

  std::vector<std::string> read_inputs(const LayerKind& kind, const std::vector<std::string>& earlier) const {
    const Key key = own(*find_key("layer.NAME.inputs", of_layers_));
    const std::string text = value(key);
    using enum LayerKind::Inputs;
    if (kind.inputs == none && text == key.fallback) return {};
    std::vector<std::string> inputs;
    for (const std::string& item : list_items(key, text == key.fallback ? earlier.back() : text)) {
      // No name holds a comma, so here one separates inside quotes too.
      for (const std::string& name : split_names(lower_case(item))) inputs.push_back(name);
    }
    for (const std::string& name : inputs) {
      if (std::ranges::count(earlier, name) > 0) continue;
      refuse("{}: {} names {}, which is neither `input` nor a layer before this one{}", origin_(key.name), key.name,
             ascii_excerpt(name), advice_on_name(name, earlier));
    }
    if (kind.inputs != (inputs.size() == 1 ? one : inputs.size() == 2 && kind.inputs == two ? two : several)) {
      constexpr std::array wanted{"one input; join several with add or concat first", "no input", "two inputs",
                                  "two inputs or more"};
      refuse("{}: {} is {}, but a layer of type {} takes {}", origin_(key.name), key.name, order_value(inputs),
             kind.name, wanted.at(static_cast<size_t>(kind.inputs)));
    }
    return inputs;
  }

  const std::string& name_;
  const DeckValues& values_;
  std::span<const Key> of_layers_;
  const Origin& origin_;
};

// Dots nest names as modules do in PyTorch.
bool is_valid_name(const std::string& name) {
  return name.size() <= longest_name && ("." + name + ".").find("..") == std::string::npos &&
         name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-.") == std::string::npos;
}

}  // namespace

std::string order_value(const std::vector<std::string>& names) { return join({names.begin(), names.end()}); }

std::vector<std::string> layer_names(std::span<const IniLine> headings) {
  std::vector<std::string> names;
  for (const IniLine& heading : headings) {
    const std::string name = heading.section.substr(layer_prefix.size());
    if (names.size() == most_layers) refuse("{}: a network may have {} layers at most", heading.origin, most_layers);
    if (!is_valid_name(name)) {
      refuse("{}: a layer is named {}; use up to {} letters, digits, _ and -, with single dots between them",
             heading.origin, ascii_excerpt(name), longest_name);
    }
    if (name == "input" || name == "loss" || name == "auto") {
      refuse("{}: a layer is named {}, but input, loss and auto are reserved; choose another name", heading.origin,
             name);
    }
    if (const auto first = std::ranges::find(names, name); first != names.end()) {
      refuse("{}: [{}] is repeated; it first stands at {}. Give each layer its own name", heading.origin,
             heading.section, headings[first - names.begin()].origin);
    }
    names.push_back(name);
  }
  return names;
}

void require_layer(const std::string& key, const std::vector<std::string>& names, const std::string& origin,
                   const std::string& owner) {
  const std::string name = layer_in(key);
  if (std::ranges::count(names, name) > 0) return;
  refuse("{}: unknown key {}, as {} has no [layer.{}]{}", origin, ascii_excerpt(key), owner, name,
         advice_on_name(name, names));
}

bool is_layer_key(const std::string& key) { return key.starts_with(layer_prefix) && key != layer_order; }

DeckValues amended_layers(const DeckValues& source, const std::string& source_name, const DeckValues& amendments,
                          const Origin& origin) {
  const std::vector<std::string> names = ordered_names(source);
  DeckValues values{{layer_order, order_value(names)}};
  for (const auto& [key, value] : amendments) {
    if (!is_layer_key(key)) continue;
    require_layer(key, names, origin(key), source_name);
    values[key] = value;
  }
  for (const auto& [key, value] : source) {
    if (!is_layer_key(key)) continue;
    const std::string type = key_of(layer_in(key), "type");
    const bool retyped = amendments.contains(type) && lower_case(amendments.at(type)) != source.at(type);
    if (!retyped || key.ends_with(".inputs")) values.emplace(key, value);
  }
  return values;
}

std::vector<Layer> read_layers(const DeckValues& values, LayerKinds kinds, const Origin& origin) {
  const std::vector<Key> keys = layer_keys(kinds);
  std::vector<Layer> layers;
  std::vector<std::string> earlier{"input"};
  for (const std::string& name : ordered_names(values)) {
    layers.push_back(LayerReader(name, values, keys, origin).read(kinds, earlier));
    earlier.push_back(name);
  }
  return layers;
}

DeckValues spell_layers(std::span<const Layer> layers) {
  DeckValues values;
  std::vector<std::string> names;
  for (const Layer& layer : layers) {
    names.push_back(layer.name);
    values[key_of(layer.name, "type")] = layer.type;
    if (!layer.inputs.empty()) values[key_of(layer.name, "inputs")] = order_value(layer.inputs);
    for (const auto& [leaf, attribute] : layer.attributes)
      values[key_of(layer.name, leaf)] = std::visit([](const auto& value) { return spell(value); }, attribute);
  }
  if (!names.empty()) values[layer_order] = order_value(names);
  return values;
}

std::vector<Difference> layer_differences(const DeckValues& before, const DeckValues& after,
                                          std::span<const Key> of_layers) {
  const auto listed = [](const DeckValues& values) {
    return values.contains(layer_order) ? values.at(layer_order) : "none";
  };
  if (listed(before) != listed(after)) return {{"the list of layers", listed(before), listed(after)}};
  std::vector<Difference> differences;
  for (const std::string& name : ordered_names(before)) {
    // A key that only one side has comes with a change of type.
    for (const Key& known : of_layers) {
      const std::string key = key_of(name, known.leaf());
      if (before.contains(key) && after.contains(key) &&
          without_repeats(known, before.at(key)) != without_repeats(known, after.at(key)))
        differences.push_back({key, before.at(key), after.at(key)});
    }
  }
  return differences;
}

}  // namespace tessera::deck
