#include "descriptions.hpp"

namespace tessera::families {

FamilyDescription olmo2() {
  return {.model_type = "olmo2",
          .class_name = "Olmo2ForCausalLM",
          .defaults = {.family = Family::olmo2,
                       .layers = 32,
                       .width = 4096,
                       .heads = 32,
                       .ffn_width = 11008,
                       .vocab_size = 50304,
                       .context_length = 2048,
                       .rope_theta = 1e4,
                       .norm_epsilon = 1e-5,
                       .qk_norm = true},
          .keys = common_keys({attention_bias_key}),
          .names = {.attention_norm = nullptr,
                    .mlp_norm = nullptr,
                    .attention_result_norm = "post_attention_layernorm",
                    .mlp_result_norm = "post_feedforward_layernorm"},
          .norms_heads_together = true,
          .usual_padding_token = 1};
}

FamilyDescription olmo3() {
  FamilyDescription type = olmo2();
  type.model_type = "olmo3";
  type.class_name = "Olmo3ForCausalLM";
  type.defaults.family = Family::olmo3;
  type.defaults.rope_theta = type.defaults.window_rope_theta = 5e5;
  type.defaults.layer_types = full_after(LayerType::sliding, 4);
  type.defaults.window = 4096;
  type.keys.push_back(window_key);
  type.listed_layers = LayerType::sliding;
  type.read_more = [](const Config& config, Architecture& model) {
    if (config.positive("rope_theta", 5e5) == model.window_rope_theta ||
        config.child("rope_parameters").child("sliding_attention").has("rope_theta"))
      return;
    config.reject("rope_theta",
                  "transformers 4 applies it to the sliding layers, and 5 does not. Give theirs in "
                  "rope_parameters.sliding_attention.rope_theta");
  };
  return type;
}

FamilyDescription olmoe() {
  return {.model_type = "olmoe",
          .class_name = "OlmoeForCausalLM",
          .defaults = {.family = Family::olmoe,
                       .layers = 16,
                       .width = 2048,
                       .heads = 16,
                       .ffn_width = 2048,
                       .vocab_size = 50304,
                       .context_length = 4096,
                       .rope_theta = 1e4,
                       .norm_epsilon = 1e-5,
                       .qk_norm = true,
                       .experts = 64,
                       .active_experts = 8,
                       .normalizes_experts = false},
          .keys = common_keys({attention_bias_key,
                               experts_key,
                               active_experts_key,
                               normalizes_experts_key,
                               {"clip_qkv", &Architecture::qkv_clip, true}}),
          .norms_heads_together = true,
          .usual_balance_weight = 0.01,
          .usual_padding_token = 1};
}

}  // namespace tessera::families
