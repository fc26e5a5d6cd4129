#include "transformer.hpp"

#include <fmt/ranges.h>

#include <array>
#include <cmath>
#include <ranges>

#include "tessera/core/arithmetic.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/overloaded.hpp"
#include "tessera/families/family.hpp"
#include "text.hpp"

namespace tessera::deck {
namespace {

using Kind = RopeScaling::Kind;

struct FieldKey {
  const char* key;
  Field field;
};

// Every family has these, and the deck's defaults for them.
const std::vector<FieldKey> size_keys = {{"model.layers", &Architecture::layers},
                                         {"model.width", &Architecture::width},
                                         {"model.heads", &Architecture::heads},
                                         {"model.kv_heads", &Architecture::kv_heads},
                                         {"model.head_width", &Architecture::head_width},
                                         {"model.ffn_width", &Architecture::ffn_width},
                                         {"model.vocab_size", &Architecture::vocab_size},
                                         {"model.context_length", &Architecture::context_length},
                                         {"model.norm_epsilon", &Architecture::norm_epsilon}};

// A family may vary these, and gives their defaults.
const std::vector<FieldKey> option_keys = {{"model.qkv_bias", &Architecture::qkv_bias},
                                           {"model.qk_norm", &Architecture::qk_norm},
                                           {"model.tie_embeddings", &Architecture::tie_embeddings},
                                           {"model.attention_bias", &Architecture::attention_bias},
                                           {"model.mlp_bias", &Architecture::mlp_bias},
                                           {"model.window", &Architecture::window},
                                           {"model.query_scalar", &Architecture::query_scalar},
                                           {"model.logit_cap", &Architecture::logit_cap},
                                           {"model.attention_multiplier", &Architecture::attention_multiplier},
                                           {"model.embedding_multiplier", &Architecture::embedding_multiplier},
                                           {"model.residual_multiplier", &Architecture::residual_multiplier},
                                           {"model.logit_divisor", &Architecture::logit_divisor},
                                           {"model.linear_key_heads", &Architecture::linear_key_heads},
                                           {"model.linear_value_heads", &Architecture::linear_value_heads},
                                           {"model.linear_key_width", &Architecture::linear_key_width},
                                           {"model.linear_value_width", &Architecture::linear_value_width},
                                           {"model.linear_taps", &Architecture::linear_taps},
                                           {"model.experts", &Architecture::experts},
                                           {"model.active_experts", &Architecture::active_experts},
                                           {"model.expert_width", &Architecture::expert_width},
                                           {"model.shared_expert_width", &Architecture::shared_expert_width},
                                           {"model.normalize_experts", &Architecture::normalizes_experts},
                                           {"model.qkv_clip", &Architecture::qkv_clip},
                                           {"model.rope_theta", &Architecture::rope_theta},
                                           {"model.window_rope_theta", &Architecture::window_rope_theta},
                                           {"model.rope_fraction", &Architecture::rope_fraction}};

constexpr std::array<std::string_view, 3> layer_words = {"full", "sliding", "linear"};

std::string keyword(const char* key, auto value) { return std::string(find_key(key)->type.keyword_for(value)); }

// What layer_types may list beside full layers.
std::optional<LayerType> listed_layers(Family family) {
  for (const FamilyDescription& type : family_descriptions()) {
    if (type.defaults.family == family && type.listed_layers) return type.listed_layers;
  }
  return std::nullopt;
}

void read_field(const Values& values, const FieldKey& own, Architecture& model) {
  const Overloaded read{[&](bool& flag) { flag = values.flag(own.key); },
                        [&](double& number) { number = values.real(own.key); },
                        [&](int64_t& size) { size = values.count(own.key); }};
  std::visit([&](auto member) { read(model.*member); }, own.field);
}

void read_sizes(const Values& values, const Origin& origin, Architecture& model) {
  const bool gpt2 = model.family == Family::gpt2;
  for (const FieldKey& size : size_keys) read_field(values, size, model);
  if (model.kv_heads == 0) model.kv_heads = model.heads;
  if (model.head_width == 0) {
    if (model.width % model.heads != 0) {
      refuse("{}: model.heads is {}, but must divide model.width ({}){}", origin("model.heads"), model.heads,
             model.width, gpt2 ? "" : " unless model.head_width is set");
    }
    model.head_width = model.width / model.heads;
  }
  if (model.ffn_width == 0) model.ffn_width = gpt2 ? 4 * model.width : round_up(ceil_divide(8 * model.width, 3), 256);
  if (model.context_length == 0) {
    require_values(values, {"data.sequence_length"}, origin(""), "it is also the default context length");
    model.context_length = values.count("data.sequence_length");
  }
  model.expert_width = 0;
  // transformers' defaults for these two suit only one head width.
  if (model.query_scalar > 0) model.query_scalar = model.head_width;
  if (model.attention_multiplier > 0) model.attention_multiplier = 1 / std::sqrt(static_cast<double>(model.head_width));
}

void read_layer_types(const DeckValues& given, const Origin& origin, Architecture& model) {
  constexpr const char* key = "model.layer_types";
  const std::optional<LayerType> other = listed_layers(model.family);
  if (!other) return;
  if (!given.contains(key)) {
    if (model.layer_types.size() == 1) model.layer_types = {LayerType::sliding};
    return;
  }
  const std::string_view other_word = layer_words.at(static_cast<int>(*other));
  model.layer_types.clear();
  for (const std::string& item : names_in(given.at(key))) {
    std::string word = lower_case(item);
    if (word.ends_with("_attention")) word.resize(word.rfind('_'));  // As config.json has them.
    if (word != layer_words[0] && word != other_word) {
      refuse("{}: {} has {}, but a layer of {} is full or {}. Separate them with commas", origin(key), key,
             ascii_excerpt(item), keyword("model.family", model.family), other_word);
    }
    model.layer_types.push_back(word == other_word ? *other : LayerType::full);
  }
  if (model.window == 0 && !given.contains("model.window") &&
      std::ranges::count(model.layer_types, LayerType::sliding) > 0)
    refuse("{}: {} has sliding layers, which need model.window", origin(key), key);
}

void check_heads(const Architecture& model, const Origin& origin) {
  if (model.heads % model.kv_heads != 0) {
    refuse("{}: model.kv_heads is {}, but must divide model.heads ({})", origin("model.kv_heads"), model.kv_heads,
           model.heads);
  }
  if (model.family != Family::gpt2) {
    if (model.rope_width() > 0 && model.rope_width() % 2 == 0) return;
    if (model.rope_fraction < 1) {
      refuse(
          "{}: model.rope_fraction is {}, which is {} of a head's {} features, but rotary positions need an even "
          "number",
          origin("model.rope_fraction"), model.rope_fraction, model.rope_width(), model.head_width);
    }
    refuse("{}: model.head_width (by default width/heads) is {}, but rotary positions need an even one",
           origin("model.head_width"), model.head_width);
  }
  if (model.kv_heads != model.heads) {
    refuse("{}: model.kv_heads is {}, but GPT-2 has as many as model.heads ({}); remove it, or use family llama",
           origin("model.kv_heads"), model.kv_heads, model.heads);
  }
  if (model.head_width * model.heads != model.width) {
    refuse("{}: model.head_width is {}, but in GPT-2 it is width/heads ({}/{}); remove it, or use family llama",
           origin("model.head_width"), model.head_width, model.width, model.heads);
  }
}

void read_longrope(const Values& values, const Origin& origin, int64_t pairs, RopeScaling& scaling) {
  for (const auto& [key, factors] : {std::pair("model.rope_short_factors", &scaling.short_factors),
                                     {"model.rope_long_factors", &scaling.long_factors}}) {
    *factors = values.reals(key);
    if (std::ssize(*factors) != pairs)
      refuse("{}: {} has {} numbers, but longrope needs one for each of a head's {} frequencies", origin(key), key,
             factors->size(), pairs);
  }
}

RopeScaling read_rope_scaling(const DeckValues& given, const Origin& origin, const Architecture& model) {
  const Values values(given);
  const std::string where = origin("model.rope_scaling");
  RopeScaling scaling{.kind = values.choice<Kind>("model.rope_scaling")};
  if (scaling.kind == Kind::none) return scaling;
  if (scaling.kind != Kind::longrope && description_of(model.family).longrope_context > 0)
    refuse("{}: model.rope_scaling is {}, but transformers has only longrope for {}", where,
           values.text("model.rope_scaling"), values.text("model.family"));
  require_values(values, {"model.rope_factor"}, where, "model.rope_scaling needs it");
  scaling.factor = values.real("model.rope_factor");
  if (scaling.kind == Kind::linear) return scaling;
  scaling.original_context = values.count("model.rope_original_context");
  if (scaling.kind == Kind::llama3) {
    scaling.low_frequency_factor = values.real("model.rope_low_frequency_factor");
    scaling.high_frequency_factor = values.real("model.rope_high_frequency_factor");
    if (scaling.high_frequency_factor > scaling.low_frequency_factor) return scaling;
    refuse("{}: model.rope_high_frequency_factor is {}, but must be above model.rope_low_frequency_factor ({})",
           origin("model.rope_high_frequency_factor"), scaling.high_frequency_factor, scaling.low_frequency_factor);
  }
  if (!given.contains("model.rope_original_context"))
    refuse("{}: model.rope_original_context is missing; model.rope_scaling needs it", where);
  scaling.attention_factor = values.real("model.rope_attention_factor");
  if (scaling.kind == Kind::longrope) {
    read_longrope(values, origin, model.rope_width() / 2, scaling);
    return scaling;
  }
  scaling.beta_fast = values.real("model.rope_beta_fast");
  scaling.beta_slow = values.real("model.rope_beta_slow");
  scaling.truncate = values.flag("model.rope_truncate");
  if (!scaling.truncate && model.window_rope_theta > 0)
    refuse("{}: model.rope_truncate is false, which transformers ignores for {}", origin("model.rope_truncate"),
           values.text("model.family"));
  return scaling;
}

void read_experts(const DeckValues& given, const Origin& origin, Architecture& model) {
  const Values values(given);
  if (values.count("model.experts") > 0 && !varies(model.family, &Architecture::experts))
    refuse("{}: model.experts needs family llama (as Mixtral and Qwen3 have it), olmoe or qwen3_5",
           origin("model.experts"));
  if (model.experts == 0) return;
  if (model.active_experts == 0 || model.active_experts > model.experts) {
    refuse("{}: model.active_experts is {}, but must be from 1 to model.experts ({})", origin("model.active_experts"),
           model.active_experts, model.experts);
  }
  if (model.expert_width == 0) model.expert_width = model.ffn_width;
  if (model.shared_expert_width == 0 && varies(model.family, &Architecture::shared_expert_width))
    model.shared_expert_width = model.expert_width;
  if (given.contains("model.expert_layers")) model.expert_layers = values.counts("model.expert_layers");
  if (std::ranges::count(model.expert_layers | std::views::take(model.layers), 1) == 0)
    refuse("{}: model.expert_layers leaves no layer with experts. It is a pattern of 0 and 1, not a list of layers",
           origin("model.expert_layers"));
}

// A family may have options that no one model_type has together.
void require_exportable(const Architecture& model, const Origin& origin) {
  if (find_description(model) != nullptr) return;
  if (model.family == Family::olmoe)
    refuse("{}: olmoe has experts in every block; for a dense model use family olmo2", origin("model.family"));
  if (model.experts > 0) {
    const char* key = model.mlp_bias                   ? "model.mlp_bias"
                      : model.layer_types.size() > 1   ? "model.layer_types"
                      : model.qkv_bias                 ? "model.qkv_bias"
                      : model.attention_bias           ? "model.attention_bias"
                      : model.expert_layers.size() > 1 ? "model.expert_layers"
                                                       : "model.normalize_experts";
    const bool never = model.mlp_bias || model.layer_types.size() > 1 || model.family != Family::llama;
    const char* at_fault = model.family == Family::llama ? key : "model.expert_layers";
    refuse("{}: no model of transformers has experts with this {}{}", origin(at_fault), at_fault,
           never ? "" : ", except a llama with model.qk_norm");
  }
  if (model.mlp_bias && (model.qkv_bias || model.qk_norm))
    refuse("{}: model.mlp_bias cannot go with model.qkv_bias or model.qk_norm, as no model of transformers has both",
           origin("model.mlp_bias"));
  refuse(
      "{}: model.window needs model.qkv_bias or model.qk_norm in a llama, as Qwen has them; otherwise use family "
      "mistral",
      origin("model.window"));
}

}  // namespace

Architecture read_transformer(const DeckValues& given, const Origin& origin) {
  const Values values(given);
  require_values(values, {"model.family", "model.layers", "model.width", "model.heads", "model.vocab_size"}, origin(""),
                 "describe the model in the deck, or name one in model.init_from");
  const FamilyDescription& type = description_of(values.choice<Family>("model.family"));
  Architecture model = type.defaults;
  read_sizes(values, origin, model);
  for (const FieldKey& option : option_keys) {
    if (given.contains(option.key) && values.has(option.key) && varies(model.family, option.field))
      read_field(values, option, model);
  }
  if (type.gates_mlp && given.contains("model.activation"))
    model.activation = values.choice<Activation>("model.activation");
  if (type.lists_rope_layers && given.contains("model.rope_layers"))
    model.rope_layers = values.counts("model.rope_layers");
  read_layer_types(given, origin, model);
  read_experts(given, origin, model);
  check_heads(model, origin);
  if (model.linear_key_heads > 0 && model.linear_value_heads % model.linear_key_heads != 0) {
    refuse("{}: model.linear_key_heads is {}, but must divide model.linear_value_heads ({})",
           origin("model.linear_key_heads"), model.linear_key_heads, model.linear_value_heads);
  }
  if (type.names.positions == nullptr) model.rope_scaling = read_rope_scaling(given, origin, model);
  simplify(model);
  require_exportable(model, origin);
  return model;
}

DeckValues spell_transformer(const Architecture& model) {
  DeckValues values;
  const auto put = [&](const char* key, const auto& value) { values[key] = fmt::format("{}", value); };
  const auto put_list = [&](const char* key, const auto& items) {
    values[key] = fmt::format("{}", fmt::join(items, ", "));
  };
  for (const auto* fields : {&size_keys, &option_keys}) {
    for (const FieldKey& own : *fields) std::visit([&](auto member) { put(own.key, model.*member); }, own.field);
  }
  put("model.activation", keyword("model.activation", model.activation));
  std::vector<std::string_view> types;
  types.reserve(model.layer_types.size());
  for (const LayerType type : model.layer_types) types.push_back(layer_words.at(static_cast<int>(type)));
  put_list("model.layer_types", types);
  put_list("model.rope_layers", model.rope_layers);
  put_list("model.expert_layers", model.expert_layers);
  const RopeScaling& scaling = model.rope_scaling;
  put("model.rope_scaling", keyword("model.rope_scaling", scaling.kind));
  put("model.rope_factor", scaling.factor);
  put("model.rope_original_context", scaling.original_context);
  put("model.rope_low_frequency_factor", scaling.low_frequency_factor);
  put("model.rope_high_frequency_factor", scaling.high_frequency_factor);
  put("model.rope_attention_factor",
      scaling.attention_factor > 0 ? fmt::format("{}", scaling.attention_factor) : "auto");
  put("model.rope_beta_fast", scaling.beta_fast);
  put("model.rope_beta_slow", scaling.beta_slow);
  put("model.rope_truncate", scaling.truncate);
  put_list("model.rope_short_factors", scaling.short_factors);
  put_list("model.rope_long_factors", scaling.long_factors);
  return values;
}

std::vector<UnusedKeys> unused_transformer_keys(const Architecture& model) {
  if (model.family == Family::network) {
    UnusedKeys all{{}, "on a network"};
    for (const auto& [key, value] : spell_transformer(model)) {
      if (key != "model.norm_epsilon") all.keys.push_back(find_key(key)->name.c_str());
    }
    all.keys.insert(all.keys.end(), {"model.balance_weight", "model.padding_token", "parallel.expert"});
    return {all};
  }
  const FamilyDescription& type = description_of(model.family);
  const std::string on_family =
      "on " + (model.family == Family::gpt2 ? "GPT-2" : keyword("model.family", model.family));
  std::vector<UnusedKeys> unused;
  const auto unless = [&](bool used, std::vector<const char*> keys, const std::string& reason) {
    if (!used) unused.push_back({std::move(keys), reason});
  };
  const bool rotary = type.names.positions == nullptr;
  const std::string not_rotary = on_family + ", which learns its positions";
  for (const auto& [key, field] : option_keys) {
    const std::string_view name = key;
    if (name.find("expert") != std::string_view::npos && name != "model.experts" && model.experts == 0) {
      unless(false, {key}, "without model.experts");
      continue;
    }
    unless(varies(model.family, field), {key},
           type.always_biased && name.ends_with("_bias") ? on_family + ", which has every bias"
           : name == "model.rope_theta"                  ? not_rotary
                                                         : on_family);
  }
  unless(model.experts > 0, {"model.expert_layers", "model.balance_weight", "parallel.expert"},
         "without model.experts");
  unless(type.gates_mlp, {"model.activation"}, on_family);
  unless(listed_layers(model.family).has_value(), {"model.layer_types"}, on_family);
  unless(type.lists_rope_layers, {"model.rope_layers"}, on_family);
  unless(rotary, {"model.rope_scaling"}, not_rotary);
  const auto unless_scaling = [&](std::vector<Kind> kinds, std::vector<const char*> keys, const char* reason) {
    unless(std::ranges::count(kinds, model.rope_scaling.kind) > 0, std::move(keys), rotary ? reason : not_rotary);
  };
  using enum RopeScaling::Kind;
  unless_scaling({llama3, yarn, longrope}, {"model.rope_original_context"},
                 "unless model.rope_scaling is llama3, yarn or longrope");
  unless_scaling({llama3}, {"model.rope_low_frequency_factor", "model.rope_high_frequency_factor"},
                 "unless model.rope_scaling is llama3");
  unless_scaling({yarn, longrope}, {"model.rope_attention_factor"}, "unless model.rope_scaling is yarn or longrope");
  unless_scaling({yarn}, {"model.rope_beta_fast", "model.rope_beta_slow", "model.rope_truncate"},
                 "unless model.rope_scaling is yarn");
  unless_scaling({longrope}, {"model.rope_short_factors", "model.rope_long_factors"},
                 "unless model.rope_scaling is longrope");
  unless_scaling({linear, llama3, yarn, longrope}, {"model.rope_factor"}, "without model.rope_scaling");
  return unused;
}

}  // namespace tessera::deck
