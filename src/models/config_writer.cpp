#include <algorithm>
#include <nlohmann/json.hpp>

#include "tessera/core/json.hpp"
#include "tessera/models/huggingface_config.hpp"

namespace tessera {
namespace {

using nlohmann::json;

json gpt2_config(const Architecture& model, double dropout) {
  return {{"model_type", "gpt2"},
          {"architectures", {"GPT2LMHeadModel"}},
          {"n_layer", model.layers},
          {"n_embd", model.width},
          {"n_head", model.heads},
          {"n_inner", model.ffn_width},
          {"n_positions", model.context_length},
          {"activation_function", "gelu_new"},
          {"layer_norm_epsilon", model.norm_epsilon},
          {"embd_pdrop", dropout},
          {"resid_pdrop", dropout},
          {"attn_pdrop", 0.0}};
}

json rope_config(const RopeScaling& scaling) {
  if (scaling.kind == RopeScaling::Kind::none) return {{"rope_type", "default"}};
  if (scaling.kind == RopeScaling::Kind::linear) return {{"rope_type", "linear"}, {"factor", scaling.factor}};
  return {{"rope_type", "llama3"},
          {"factor", scaling.factor},
          {"low_freq_factor", scaling.low_frequency_factor},
          {"high_freq_factor", scaling.high_frequency_factor},
          {"original_max_position_embeddings", scaling.original_context}};
}

json llama_config(const Architecture& model) {
  std::pair type{"llama", "LlamaForCausalLM"};
  if (model.qkv_bias) type = {"qwen2", "Qwen2ForCausalLM"};
  if (model.qk_norm) type = {"qwen3", "Qwen3ForCausalLM"};
  json config{{"model_type", type.first},
              {"architectures", {type.second}},
              {"num_hidden_layers", model.layers},
              {"hidden_size", model.width},
              {"num_attention_heads", model.heads},
              {"num_key_value_heads", model.kv_heads},
              {"head_dim", model.head_width},
              {"intermediate_size", model.ffn_width},
              {"max_position_embeddings", model.context_length},
              {"hidden_act", "silu"},
              {"rms_norm_eps", model.norm_epsilon},
              {"attention_dropout", 0.0},
              {"rope_theta", model.rope_theta},
              {"rope_parameters", rope_config(model.rope_scaling)}};
  if (model.rope_scaling.kind != RopeScaling::Kind::none) config["rope_scaling"] = config["rope_parameters"];
  config["rope_parameters"]["rope_theta"] = model.rope_theta;
  if (model.qk_norm) config["attention_bias"] = model.qkv_bias;
  return config;
}

// One id or a list, as far as the model has them. Otherwise null, since transformers' defaults belong to other
// vocabularies.
json token_ids(const json& source, const char* key, int64_t vocab_size) {
  const json ids = source.value(key, json());
  const auto in_vocabulary = [&](const json& id) { return id.is_number_unsigned() && id < vocab_size; };
  if (!ids.is_array()) return in_vocabulary(ids) ? ids : json();
  json kept;
  std::copy_if(ids.begin(), ids.end(), std::back_inserter(kept), in_vocabulary);
  return kept;
}

}  // namespace

std::string write_huggingface_config(const Architecture& architecture, double dropout, DType dtype,
                                     const std::string& source_config) {
  json config = architecture.family == Family::gpt2 ? gpt2_config(architecture, dropout) : llama_config(architecture);
  config["vocab_size"] = architecture.vocab_size;
  config["tie_word_embeddings"] = architecture.tie_embeddings;
  config["torch_dtype"] = config["dtype"] = is_bf16(dtype) ? "bfloat16" : "float32";
  const json source =
      source_config.empty() ? json::object() : parse_json_object(source_config, "the stored config.json");
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    config[key] = token_ids(source, key, architecture.vocab_size);
  }
  // Without a version, transformers takes a large tokenizer for Mistral's, and advises a fix that would break it.
  const json version = source.value("transformers_version", json());
  config["transformers_version"] = version.is_string() ? version : json("5.0.0");
  return config.dump(2) + "\n";
}

}  // namespace tessera
