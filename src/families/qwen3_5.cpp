#include "descriptions.hpp"

namespace tessera::families {

// Qwen3.6 has the same model_type.
FamilyDescription qwen3_5() {
  return {.model_type = "qwen3_5_text",
          .class_name = "Qwen3_5ForCausalLM",
          .defaults = {.family = Family::qwen3_5,
                       .layers = 32,
                       .width = 4096,
                       .heads = 16,
                       .kv_heads = 4,
                       .head_width = 256,
                       .ffn_width = 12288,
                       .vocab_size = 248320,
                       .context_length = 32768,
                       .rope_theta = 1e4,
                       .norm_epsilon = 1e-6,
                       .qk_norm = true,
                       .layer_types = full_after(LayerType::linear, 4),
                       .rope_fraction = 0.25,
                       .linear_key_heads = 16,
                       .linear_value_heads = 32,
                       .linear_key_width = 128,
                       .linear_value_width = 128,
                       .linear_taps = 4},
          .keys = common_keys({attention_bias_key,
                               {"linear_num_key_heads", &Architecture::linear_key_heads},
                               {"linear_num_value_heads", &Architecture::linear_value_heads},
                               {"linear_key_head_dim", &Architecture::linear_key_width},
                               {"linear_value_head_dim", &Architecture::linear_value_width},
                               {"linear_conv_kernel_dim", &Architecture::linear_taps}}),
          .norm = FamilyDescription::Norm::rms_from_one,
          .gates_attention = true,
          .listed_layers = LayerType::linear,
          .period_key = "full_attention_interval",
          .turns_part_of_heads = true,
          .multimodal_type = "qwen3_5",
          .read_more = [](const Config& config, Architecture& model) {
            // transformers always gates, but other programs obey this key.
            config.require_flag("attn_output_gate", true);
            if (model.linear_value_heads % model.linear_key_heads != 0)
              config.reject("linear_num_key_heads", "it must divide linear_num_value_heads");
          }};
}

FamilyDescription qwen3_5_moe() {
  FamilyDescription type = qwen3_5();
  type.model_type = "qwen3_5_moe_text";
  type.class_name = "Qwen3_5MoeForCausalLM";
  type.multimodal_type = "qwen3_5_moe";
  Architecture& sizes = type.defaults;
  sizes.layers = 40;
  sizes.width = 2048;
  sizes.kv_heads = 2;
  sizes.experts = 256;
  sizes.active_experts = 8;
  sizes.expert_width = sizes.shared_expert_width = 512;
  std::erase_if(type.keys, [](const ConfigKey& key) { return key.field == Field(&Architecture::ffn_width); });
  type.keys.insert(type.keys.end(), {{"num_experts", &Architecture::experts},
                                     active_experts_key,
                                     expert_width_key,
                                     {"shared_expert_intermediate_size", &Architecture::shared_expert_width}});
  return type;
}

}  // namespace tessera::families
