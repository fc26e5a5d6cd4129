#include <algorithm>
#include <nlohmann/json.hpp>

#include "config.hpp"
#include "tessera/core/json.hpp"
#include "tessera/families/huggingface_config.hpp"

namespace tessera {
namespace {

using nlohmann::json;
using Kind = RopeScaling::Kind;

constexpr const char* stored_config = "the stored config.json";

json scaling_config(const Architecture& model, const FamilyDescription& type) {
  const RopeScaling& scaling = model.rope_scaling;
  json rope{{"rope_type", rope_type_names.at(static_cast<int>(scaling.kind))}};
  if (scaling.kind == Kind::none) return rope;
  rope["factor"] = scaling.factor;
  if (scaling.kind == Kind::linear) return rope;
  rope[original_key] = scaling.original_context;
  if (scaling.attention_factor > 0) rope["attention_factor"] = scaling.attention_factor;
  if (scaling.kind == Kind::llama3) {
    rope.update(
        {{"low_freq_factor", scaling.low_frequency_factor}, {"high_freq_factor", scaling.high_frequency_factor}});
  } else if (scaling.kind == Kind::yarn) {
    rope.update({{"beta_fast", scaling.beta_fast}, {"beta_slow", scaling.beta_slow}, {"truncate", scaling.truncate}});
  } else {
    rope.update({{"short_factor", scaling.short_factors}, {"long_factor", scaling.long_factors}});
  }
  if (type.longrope_context == 0) return rope;
  // Phi-3 in transformers 4 takes only its three keys.
  rope["type"] = rope["rope_type"];
  for (const char* key : {"rope_type", original_key}) rope.erase(key);
  if (scaling.factor == static_cast<double>(model.context_length) / static_cast<double>(scaling.original_context))
    rope.erase("factor");
  return rope;
}

void write_rope(const Architecture& model, const FamilyDescription& type, json& config) {
  json rope = scaling_config(model, type);
  if (model.rope_scaling.kind != Kind::none) config["rope_scaling"] = rope;
  if (type.longrope_context > 0 && model.rope_scaling.kind != Kind::none)
    config[original_key] = model.rope_scaling.original_context;
  config["rope_theta"] = rope["rope_theta"] = model.rope_theta;
  if (type.turns_part_of_heads) config["partial_rotary_factor"] = rope["partial_rotary_factor"] = model.rope_fraction;
  config["rope_parameters"] = rope;
  if (model.window_rope_theta == 0) return;
  const json sliding{{"rope_type", "default"}, {"rope_theta", model.window_rope_theta}};
  config["rope_parameters"] = {{"full_attention", rope}, {"sliding_attention", sliding}};
  if (model.window_rope_theta != model.rope_theta) config["rope_local_base_freq"] = model.window_rope_theta;
}

void write_layer_types(const Architecture& model, const FamilyDescription& type, json& config) {
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    if (type.listed_layers)
      config["layer_types"].push_back(layer_type_names.at(static_cast<int>(model.layer_type(layer))));
    if (type.lists_rope_layers) config["no_rope_layers"].push_back(model.has_rope(layer) ? 1 : 0);
    if (type.lists_dense_layers && !model.is_sparse(layer)) config["mlp_only_layers"].push_back(layer);
  }
  if (type.switches_window) config["use_sliding_window"] = model.window > 0;
  // transformers makes the sliding layers' mask even if there are none.
  if (model.window == 0 && model.window_rope_theta > 0) config["sliding_window"] = type.defaults.window;
}

json text_config(const Architecture& given, double dropout) {
  const FamilyDescription& type = description_of(given);
  const Architecture model = as_exported(given);
  json config{{"model_type", type.model_type}};
  for (const ConfigKey& key : type.keys) {
    std::visit([&](auto member) { config[key.name] = model.*member; }, key.field);
    if (key.nullable && config[key.name] == 0) config[key.name] = nullptr;
  }
  if (type.names.positions != nullptr) {
    config.update(
        {{type.activation_key, "gelu_new"}, {"embd_pdrop", dropout}, {"resid_pdrop", dropout}, {"attn_pdrop", 0.0}});
    return config;
  }
  config[type.activation_key] =
      std::array{"silu", "gelu_pytorch_tanh", "gelu", "relu"}.at(static_cast<int>(model.activation));
  config["attention_dropout"] = 0.0;
  write_layer_types(model, type, config);
  write_rope(model, type, config);
  return config;
}

const char* dtype_name(DType dtype) { return is_bf16(dtype) ? "bfloat16" : "float32"; }

// One id or a list, as far as the model has them. Otherwise null, since transformers' defaults belong to other
// vocabularies.
json token_ids(const json& source, const char* key, int64_t vocab_size) {
  json ids = source.value(key, json());
  if (const json inner = source.value("text_config", json()); ids.is_null() && inner.is_object())
    ids = inner.value(key, json());
  const auto in_vocabulary = [&](const json& id) { return id.is_number_unsigned() && id < vocab_size; };
  if (!ids.is_array()) return in_vocabulary(ids) ? ids : json();
  json kept;
  std::copy_if(ids.begin(), ids.end(), std::back_inserter(kept), in_vocabulary);
  return kept;
}

}  // namespace

std::string write_huggingface_config(const Architecture& architecture, double dropout, DType dtype,
                                     const std::string& source_config) {
  json config = text_config(architecture, dropout);
  config["architectures"] = {description_of(architecture).class_name};
  config["torch_dtype"] = config["dtype"] = dtype_name(dtype);
  const json source = source_config.empty() ? json::object() : parse_json_object(source_config, stored_config);
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    config[key] = token_ids(source, key, architecture.vocab_size);
  }
  for (const char* key : {"initializer_range", "output_router_logits", "router_aux_loss_coef"}) {
    if (source.contains(key) && source.value("model_type", json()) == config["model_type"]) config[key] = source[key];
  }
  // Without a version, transformers takes a large tokenizer for Mistral's, and advises a fix that would break it.
  const json version = source.value("transformers_version", json());
  config["transformers_version"] = version.is_string() ? version : json("5.0.0");
  return config.dump(2) + "\n";
}

std::string write_multimodal_config(const Architecture& architecture, DType dtype, const std::string& source_config) {
  json config = parse_json_object(source_config, stored_config);
  json& text = config["text_config"];
  if (parse_huggingface_config(source_config, stored_config) != architecture) {
    json own = text_config(architecture, 0);
    // How RoPE treats images is no part of the text model.
    for (const char* object : {"rope_scaling", "rope_parameters"}) {
      for (const auto& [key, value] : text[object].items()) {
        if (!key.starts_with("mrope")) continue;
        own["rope_parameters"][key] = value;
        if (own.contains("rope_scaling")) own["rope_scaling"][key] = value;
      }
      text.erase(object);
    }
    text.update(own);
    config["tie_word_embeddings"] = architecture.tie_embeddings;
  }
  config["dtype"] = dtype_name(dtype);
  for (json* object : {&config, &text}) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (object->contains(key)) (*object)[key] = dtype_name(dtype);
    }
  }
  return config.dump(2) + "\n";
}

}  // namespace tessera
