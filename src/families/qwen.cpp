#include "descriptions.hpp"

namespace tessera::families {
namespace {

// Without layer_types, the window is for the layers from max_window_layers on.
void read_windowed_layers(const Config& config, Architecture& model) {
  if (config.has("layer_types")) return;
  model.layer_types.assign(std::min(config.count("max_window_layers", 28), model.layers), LayerType::full);
  model.layer_types.resize(model.layers, LayerType::sliding);
}

}  // namespace

FamilyDescription qwen2() {
  return {.model_type = "qwen2",
          .class_name = "Qwen2ForCausalLM",
          .defaults = {.family = Family::llama,
                       .layers = 32,
                       .width = 4096,
                       .heads = 32,
                       .kv_heads = 32,
                       .ffn_width = 22016,
                       .vocab_size = 151936,
                       .context_length = 32768,
                       .qkv_bias = true,
                       .rope_theta = 1e4,
                       .norm_epsilon = 1e-6,
                       .window = 4096},
          .keys = common_keys({window_key}),
          .listed_layers = LayerType::sliding,
          .switches_window = true,
          .read_more = read_windowed_layers};
}

FamilyDescription qwen3() {
  FamilyDescription type = qwen2();
  type.model_type = "qwen3";
  type.class_name = "Qwen3ForCausalLM";
  type.defaults.head_width = 128;
  type.defaults.qkv_bias = false;
  type.defaults.qk_norm = true;
  type.keys.push_back(attention_bias_key);
  return type;
}

FamilyDescription qwen3_moe() {
  FamilyDescription type = qwen3();
  type.model_type = "qwen3_moe";
  type.class_name = "Qwen3MoeForCausalLM";
  Architecture& sizes = type.defaults;
  sizes.layers = 24;
  sizes.width = 2048;
  sizes.kv_heads = 4;
  sizes.head_width = 0;
  sizes.ffn_width = 6144;
  sizes.layer_types = {LayerType::sliding};
  sizes.experts = 128;
  sizes.active_experts = 8;
  sizes.expert_width = 768;
  sizes.normalizes_experts = false;
  type.keys.insert(type.keys.end(), {experts_key, active_experts_key, expert_width_key, normalizes_experts_key});
  type.listed_layers.reset();
  type.lists_dense_layers = true;
  type.read_more = nullptr;
  return type;
}

}  // namespace tessera::families
