#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

#include "tessera/core/error.hpp"
#include "tessera/core/json.hpp"
#include "tessera/models/huggingface_config.hpp"

namespace tessera {
namespace {

using nlohmann::json;

constexpr double default_rope_theta = 10000;

// One JSON object of a configuration. As in transformers, a key that is absent or null has its default.
class Config {
 public:
  Config(json values, std::string prefix) : values_(std::move(values)), prefix_(std::move(prefix)) {}

  bool mentions(const char* key) const { return values_.contains(key); }
  bool has(const char* key) const { return mentions(key) && !at(key).is_null(); }
  const json& at(const char* key) const { return values_.at(key); }

  [[noreturn]] void reject(const char* key, const std::string& remedy) const {
    refuse("{}{} is {}; {}", prefix_, key, mentions(key) ? show(at(key)) : "missing", remedy);
  }

  int64_t size(const char* key, int64_t fallback) const {
    if (!has(key)) return fallback;
    const bool valid = at(key).is_number_unsigned() && at(key).get<uint64_t>() - 1 < INT32_MAX;
    if (!valid) reject(key, fmt::format("it must be a whole number from 1 to {}", INT32_MAX));
    return at(key).get<int64_t>();
  }

  // transformers reads either name.
  int64_t size(const char* key, const char* alias, int64_t fallback) const {
    const int64_t value = size(key, size(alias, fallback));
    if (size(alias, value) != value) reject(alias, fmt::format("it contradicts {}, which is {}", key, value));
    return value;
  }

  double positive(const char* key, double fallback) const {
    if (!has(key)) return fallback;
    if (!at(key).is_number() || at(key).get<double>() <= 0) reject(key, "it must be a number above 0");
    return at(key).get<double>();
  }

  double positive(const char* key) const {
    if (!has(key)) reject(key, "it must be a number above 0");
    return positive(key, 0);
  }

  bool flag(const char* key, bool fallback) const {
    if (!has(key)) return fallback;
    if (!at(key).is_boolean()) reject(key, "it must be true or false");
    return at(key).get<bool>();
  }

  void allow_only(const char* key, const std::vector<json>& allowed) const {
    if (!has(key) || std::ranges::count(allowed, at(key)) > 0) return;
    std::string choices;
    for (const json& choice : allowed) choices += (choices.empty() ? "" : " or ") + show(choice);
    reject(key, "Tessera supports only " + choices);
  }

  Config child(const char* key) const {
    if (has(key) && !at(key).is_object()) reject(key, "it must be an object");
    return {has(key) ? at(key) : json::object(), prefix_ + key + "."};
  }

 private:
  json values_;
  std::string prefix_;
};

Architecture read_gpt2(const Config& config) {
  config.allow_only("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  config.allow_only("scale_attn_weights", {true});
  config.allow_only("scale_attn_by_inverse_layer_idx", {false});
  Architecture model{.family = Family::gpt2};
  model.layers = config.size("n_layer", "num_hidden_layers", 12);
  model.width = config.size("n_embd", "hidden_size", 768);
  model.heads = model.kv_heads = config.size("n_head", "num_attention_heads", 12);
  if (model.width % model.heads != 0) config.reject("n_embd", fmt::format("{} heads do not divide it", model.heads));
  model.head_width = model.width / model.heads;
  model.ffn_width = config.size("n_inner", 4 * model.width);
  model.vocab_size = config.size("vocab_size", 50257);
  model.context_length = config.size("n_positions", "max_position_embeddings", 1024);
  model.tie_embeddings = config.flag("tie_word_embeddings", true);
  model.rope_theta = default_rope_theta;
  model.norm_epsilon = config.positive("layer_norm_epsilon", 1e-5);
  return model;
}

RopeScaling read_rope_scaling(const Config& rope, int64_t original_context) {
  const char* type_key = rope.has("rope_type") ? "rope_type" : "type";
  rope.allow_only(type_key, {"default", "linear", "llama3"});
  const json type = rope.has(type_key) ? rope.at(type_key) : json("default");
  if (type == "default") {
    rope.allow_only("factor", {1});
    return {};
  }
  if (type == "linear") return {.kind = RopeScaling::Kind::linear, .factor = rope.positive("factor")};
  const RopeScaling scaling{RopeScaling::Kind::llama3, rope.positive("factor"), rope.positive("low_freq_factor"),
                            rope.positive("high_freq_factor"),
                            rope.size("original_max_position_embeddings", original_context)};
  if (scaling.high_frequency_factor <= scaling.low_frequency_factor)
    rope.reject("high_freq_factor", "it must be above low_freq_factor");
  return scaling;
}

// transformers 4 has rope_theta and rope_scaling; 5 has both inside rope_parameters.
void read_rope(const Config& config, Architecture& model) {
  config.allow_only("partial_rotary_factor", {1});
  constexpr const char* original_key = "original_max_position_embeddings";
  double theta = config.positive("rope_theta", 0);
  std::optional<RopeScaling> scaling;
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    const Config rope = config.child(key);
    if (!config.has(key) || config.at(key).empty()) continue;
    rope.allow_only("partial_rotary_factor", {1});
    if (rope.has("full_attention")) rope.reject("full_attention", "Tessera supports only one RoPE for all layers");
    const double stated = rope.positive("rope_theta", theta);
    if (theta != 0 && stated != theta) rope.reject("rope_theta", fmt::format("it contradicts rope_theta {}", theta));
    theta = stated;
    const RopeScaling own = read_rope_scaling(rope, config.size(original_key, model.context_length));
    if (scaling && own != *scaling) config.reject(key, "it contradicts rope_scaling");
    if (own.kind == RopeScaling::Kind::llama3 &&
        config.size(original_key, own.original_context) != own.original_context) {
      config.reject(original_key, fmt::format("it contradicts that of {}", key));
    }
    scaling = own;
  }
  model.rope_theta = theta == 0 ? default_rope_theta : theta;
  model.rope_scaling = scaling.value_or(RopeScaling{});
}

void require_full_attention(const Config& config, int64_t layers) {
  if (config.has("layer_types")) {
    for (const json& type : config.at("layer_types")) {
      if (type != "full_attention") config.reject("layer_types", "Tessera has no sliding window, only full_attention");
    }
    return;
  }
  // The window is for the layers from max_window_layers on.
  const json first_windowed = config.has("max_window_layers") ? config.at("max_window_layers") : json(28);
  const bool has_window = config.has("sliding_window") || !config.mentions("sliding_window");
  if (has_window && first_windowed < layers) config.allow_only("use_sliding_window", {false});
}

Architecture read_llama(const Config& config, const json& type) {
  const bool qwen = type != "llama";
  config.allow_only("hidden_act", {"silu", "swish"});
  Architecture model{.family = Family::llama, .qkv_bias = type == "qwen2", .qk_norm = type == "qwen3"};
  model.layers = config.size("num_hidden_layers", 32);
  model.width = config.size("hidden_size", 4096);
  model.heads = config.size("num_attention_heads", 32);
  model.kv_heads =
      config.size("num_key_value_heads", qwen && !config.mentions("num_key_value_heads") ? 32 : model.heads);
  if (model.heads % model.kv_heads != 0) {
    config.reject("num_key_value_heads", fmt::format("it must divide the {} attention heads", model.heads));
  }
  model.head_width = config.size("head_dim", model.qk_norm ? 128 : model.width / model.heads);
  if (model.head_width == 0 || model.head_width % 2 != 0) {
    config.reject("head_dim", fmt::format("RoPE needs heads of even width, and these have {}", model.head_width));
  }
  model.ffn_width = config.size("intermediate_size", qwen ? 22016 : 11008);
  model.vocab_size = config.size("vocab_size", qwen ? 151936 : 32000);
  model.context_length = config.size("max_position_embeddings", qwen ? 32768 : 2048);
  model.tie_embeddings = config.flag("tie_word_embeddings", false);
  read_rope(config, model);
  model.norm_epsilon = config.positive("rms_norm_eps", 1e-6);
  // Each is checked only for the types whose code in transformers reads it.
  if (qwen) require_full_attention(config, model.layers);
  if (!model.qkv_bias) config.allow_only("attention_bias", {false});
  if (!qwen) config.allow_only("mlp_bias", {false});
  return model;
}

}  // namespace

Architecture parse_huggingface_config(const std::string& text, const std::string& file) {
  const Config config(parse_json_object(text, file), file + ": ");
  if (!config.has("model_type")) config.reject("model_type", "it must be gpt2, llama, qwen2 or qwen3");
  config.allow_only("model_type", {"gpt2", "llama", "qwen2", "qwen3"});
  config.allow_only("add_cross_attention", {false});
  config.allow_only("is_causal", {true});
  if (config.has("quantization_config")) {
    config.reject("quantization_config", "Tessera cannot train quantised weights: use the fp32, fp16 or bf16 model");
  }
  if (config.has("configuration_files")) {
    config.reject("configuration_files", "copy the one of these that is meant over this file, without that key");
  }
  if (const Config code = config.child("auto_map"); code.has("AutoModelForCausalLM") || code.has("AutoModel")) {
    config.reject("auto_map",
                  "Tessera cannot run a model's own code. If that computes what transformers does for this "
                  "model_type, remove the key");
  }
  const json& type = config.at("model_type");
  return type == "gpt2" ? read_gpt2(config) : read_llama(config, type);
}

}  // namespace tessera
