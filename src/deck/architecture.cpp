#include <array>
#include <utility>

#include "layers.hpp"
#include "names.hpp"
#include "tessera/core/arithmetic.hpp"
#include "tessera/core/error.hpp"
#include "text.hpp"
#include "transformer.hpp"
#include "values.hpp"
#include "warnings.hpp"

namespace tessera {
namespace {

using deck::Origin;
using deck::Values;

const std::vector<std::string_view> extensible_keys = {"model.context_length",
                                                       "model.vocab_size",
                                                       "model.rope_theta",
                                                       "model.rope_scaling",
                                                       "model.rope_factor",
                                                       "model.rope_original_context",
                                                       "model.rope_low_frequency_factor",
                                                       "model.rope_high_frequency_factor",
                                                       "model.rope_attention_factor",
                                                       "model.rope_beta_fast",
                                                       "model.rope_beta_slow",
                                                       "model.rope_truncate",
                                                       "model.rope_short_factors",
                                                       "model.rope_long_factors"};

// Keys that a model does not use keep their defaults, so that equal models have equal decks.
DeckValues without_unused(DeckValues values, const Architecture& model) {
  for (const auto& [keys, reason] : deck::unused_keys(model)) {
    for (const char* key : keys) values.erase(key);
  }
  return values;
}

DeckValues spell_out(const Architecture& model) {
  DeckValues values = deck::spell_layers(model.network.layers);
  const auto put = [&](const char* key, auto value) { values[key] = fmt::format("{}", value); };
  const auto put_keyword = [&](const char* key, auto value) { put(key, find_key(key)->type.keyword_for(value)); };
  put_keyword("model.family", model.family);
  values.merge(deck::spell_transformer(model));
  put_keyword("model.loss", model.network.loss);
  put("model.fixed_grid", model.network.fixed_grid);
  put("data.input_shape", shape_value(model.network.input_shape));
  put("data.target_shape", shape_value(model.network.target_shape));
  return without_unused(values, model);
}

// Values that were not read from a deck are held to the same limits.
DeckValues validated(const DeckValues& values, const std::string& origin) {
  DeckValues valid;
  for (const auto& [name, value] : values) {
    const Key* key = find_key(name);
    if (name.starts_with(deck::layer_prefix)) valid[name] = value;  // read_layers checks it.
    const bool missing = key != nullptr && key->fallback.empty() && value == "none";
    if (key != nullptr && key->role == KeyRole::architecture && !missing)
      valid[name] = deck::canonical_value(*key, value, origin);
  }
  return valid;
}

Architecture complete_network(const DeckValues& given, LayerKinds kinds, const Origin& origin) {
  const Values values(given);
  deck::require_values(values, {"model.family"}, origin(""), "[layer.NAME] sections need family = network");
  Architecture model{.family = Family::network, .norm_epsilon = values.real("model.norm_epsilon")};
  Network& network = model.network;
  network.layers = deck::read_layers(given, kinds, origin);
  if (network.layers.empty()) {
    refuse("{}: model.family is network, but there is no [layer.NAME] section; add one for each layer",
           origin("model.family"));
  }
  model.layers = std::ssize(network.layers);
  deck::require_values(values, {"model.loss"}, origin(""), "a network needs cross_entropy, mse, l1 or relative_l2");
  network.loss = values.choice<LossKind>("model.loss");
  std::vector<std::string> shapes{"data.input_shape"};
  if (is_regression(network.loss)) shapes.emplace_back("data.target_shape");
  deck::require_values(values, shapes, origin(""),
                       "without a data file to read, give one sample's shape, as in 1,28,28");
  network.fixed_grid = values.flag("model.fixed_grid");
  network.input_shape = values.counts("data.input_shape");
  network.target_shape = values.counts("data.target_shape");
  return model;
}

Architecture complete_transformer(const DeckValues& given, const Origin& origin) {
  Architecture model = deck::read_transformer(given, origin);
  validated(spell_out(model), origin("") + ", with the defaults that follow from its other sizes");
  return model;
}

// Fills in the defaults that follow from other keys, and checks the keys against each other.
Architecture complete(const DeckValues& given, LayerKinds kinds, const Origin& origin) {
  const std::string family = Values(given).text("model.family");
  const bool network = family == "network" || (family == "none" && given.contains(deck::layer_order));
  return network ? complete_network(given, kinds, origin) : complete_transformer(given, origin);
}

Architecture complete_foreign(const DeckValues& values, LayerKinds kinds, const std::string& source) {
  return complete(validated(values, source), kinds, [&](const std::string&) { return source; });
}

// A deck may leave the layers to their source. If it lists or amends them, they must be the same, defaults included.
void require_same_layers(const DeckValues& given, const Architecture& model, LayerKinds kinds, const Origin& origin,
                         const std::string& source) {
  const auto first = std::ranges::find_if(given, deck::is_layer_key, &DeckValues::value_type::first);
  if (first == given.end()) return;
  const bool listed = given.contains(deck::layer_order);
  if (model.family != Family::network) {
    refuse("{}: [layer.NAME] sections need model.family = network, but it is {} ({})",
           origin(listed ? deck::layer_order : first->first), spell_out(model).at("model.family"), source);
  }
  const DeckValues stored = deck::spell_layers(model.network.layers);
  const DeckValues own = listed ? given : deck::amended_layers(stored, source, given, origin);
  const auto differences =
      deck::layer_differences(stored, deck::spell_layers(deck::read_layers(own, kinds, origin)), layer_keys(kinds));
  if (differences.empty()) return;
  const auto& [key, theirs, ours] = differences.front();
  refuse(
      "{}: {} is {}, but {} has {}, and a model's architecture cannot change; match it, or remove all [layer.NAME] "
      "sections",
      origin(key), key, ours, source, theirs);
}

// The source's keys, with the deck's values for those that model.extend names.
DeckValues extended(const Architecture& supplied, const DeckValues& given, const Origin& origin) {
  DeckValues values = spell_out(supplied);
  const Values deck_values(given);
  const std::vector<std::string> keys = deck::extended_keys(deck_values, origin("model.extend"));
  if (supplied.family == Family::network) return values;
  for (const std::string& key : keys) {
    if (given.contains(key) && (deck_values.has(key) || key == "model.rope_scaling")) {
      values[key] = given.at(key);
    } else if (key == "model.context_length") {
      values[key] = std::to_string(std::max(supplied.context_length, deck_values.count("data.sequence_length")));
    }
  }
  // Another scaling has keys that the source has no value for.
  for (const std::string_view key : extensible_keys) {
    const auto own = given.find(std::string(key));
    if (own != given.end() && std::ranges::count(keys, "model.rope_scaling") > 0) values.insert(*own);
  }
  if (const std::string kind = Values(values).text("model.rope_scaling"); kind == "yarn" || kind == "longrope")
    values.emplace("model.rope_original_context", std::to_string(supplied.context_length));
  if (const int64_t size = Values(values).count("model.vocab_size"); size < supplied.vocab_size) {
    refuse("{}: model.vocab_size is {}, but model.extend can only add to the model's {} tokens",
           origin("model.vocab_size"), size, supplied.vocab_size);
  }
  return values;
}

void refuse_on_network(const Values& values, const Origin& origin) {
  for (const char* key : {"lora.rank", "model.adapter", "train.objective", "train.z_loss"}) {
    if (values.text(key) != deck::default_value(*find_key(key)))
      refuse("{}: {} is for language models, and this is a network; remove the key", origin(key), key);
  }
}

}  // namespace

std::vector<std::string> deck::extended_keys(const Values& values, const std::string& origin) {
  std::vector<std::string> keys;
  for (const std::string& name : values.list("model.extend")) {
    const std::string& key =
        keys.emplace_back(lower_case(name).starts_with("model.") ? lower_case(name) : "model." + lower_case(name));
    if (std::ranges::count(extensible_keys, key) > 0) continue;
    refuse("{}: model.extend names {}, which cannot differ from model.init_from's. These can: {}", origin,
           ascii_excerpt(name), join({extensible_keys.begin(), extensible_keys.end()}, ", ", " and "));
  }
  return keys;
}

Architecture Deck::architecture(const std::optional<Architecture>& supplied, const std::string& source) const {
  const Values values(written());
  const Origin origin_of = [&](const std::string& key) { return origin(key); };
  Architecture model = supplied ? complete_foreign(extended(*supplied, written(), origin_of), layer_kinds_, source)
                                : complete(written(), layer_kinds_, origin_of);
  require_same_layers(written(), model, layer_kinds_, origin_of, supplied ? source : origin("model.family"));
  if (supplied && model.family == Family::network && sets("model.fixed_grid"))
    model.network.fixed_grid = values.flag("model.fixed_grid");
  // A pattern of layers may be written at any length, and a sparse model's widths stand in for one another.
  const auto is_respelt = [&](const std::string& key) {
    const bool sparse_width = model.experts > 0 && (key == "model.ffn_width" || key.ends_with("expert_width"));
    if (key != "model.layer_types" && !key.ends_with("_layers") && !sparse_width) return false;
    DeckValues own = spell_out(model);
    own[key] = values.text(key);
    return complete(own, layer_kinds_, origin_of) == model;
  };
  for (const auto& [key, value] : supplied ? spell_out(model) : DeckValues{}) {
    if (!key.starts_with(deck::layer_prefix) && entries_.contains(key) &&
        (values.has(key) || key == "model.rope_scaling") && values.text(key) != value && !is_respelt(key)) {
      refuse("{}: {} is {}, but {} has {}, and a model's architecture cannot change; remove the key or match it{}",
             origin(key), key, values.text(key), source, value,
             std::ranges::count(extensible_keys, key) > 0 ? ". A new run may name it in model.extend" : "");
    }
  }
  if (model.family == Family::network) {
    refuse_on_network(values, origin_of);
    if (is_network() || !values.has("data.sequence_length")) return model;
    refuse("{}: data.sequence_length is for language models, but {} is a network; remove the key",
           origin("data.sequence_length"), source);
  }
  if (values.has("model.init_from")) {
    deck::require_values(values, {"data.sequence_length"}, file_.string(), "a language model needs it");
  }
  if (const int64_t length = values.count("data.sequence_length"); length > model.context_length) {
    refuse("{}: data.sequence_length is {}, but can be at most model.context_length, which is {} ({}){}",
           origin("data.sequence_length"), length, model.context_length,
           supplied ? source : origin("model.context_length"),
           supplied ? ". A new run may name context_length in model.extend" : "");
  }
  return model;
}

DeckValues Deck::resolved(const Architecture& architecture) const {
  DeckValues values = spell_out(architecture);
  values.merge(without_unused(written(), architecture));
  return Values(values).all();
}

std::string network_as_deck(const Architecture& architecture) {
  const DeckValues values = spell_out(architecture);
  std::string text;
  const auto add_section = [&](const std::string& section, const std::vector<std::string>& leaves) {
    text += fmt::format("{}[{}]\n", text.empty() ? "" : "\n", section);
    for (const std::string& leaf : leaves) {
      if (const auto found = values.find(fmt::format("{}.{}", section, leaf)); found != values.end())
        text += fmt::format("{} = {}\n", leaf, found->second);
    }
  };
  add_section("model", {"family", "norm_epsilon", "fixed_grid", "loss"});
  add_section("data", {"input_shape", "target_shape"});
  for (const Layer& layer : architecture.network.layers) {
    std::vector<std::string> leaves{"type", "inputs"};
    for (const auto& [leaf, attribute] : layer.attributes) leaves.push_back(leaf);
    add_section(std::string(deck::layer_prefix) + layer.name, leaves);
  }
  return text;
}

Architecture architecture_of(const DeckValues& resolved, LayerKinds kinds) {
  return complete_foreign(resolved, kinds, "the checkpoint's deck");
}

}  // namespace tessera
