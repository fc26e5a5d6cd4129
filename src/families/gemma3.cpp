#include "descriptions.hpp"

namespace tessera::families {

FamilyDescription gemma3() {
  return {.model_type = "gemma3_text",
          .class_name = "Gemma3ForCausalLM",
          .defaults = {.family = Family::gemma3,
                       .layers = 26,
                       .width = 2304,
                       .heads = 8,
                       .kv_heads = 4,
                       .head_width = 256,
                       .ffn_width = 9216,
                       .vocab_size = 262208,
                       .context_length = 131072,
                       .tie_embeddings = true,
                       .rope_theta = 1e6,
                       .norm_epsilon = 1e-6,
                       .qk_norm = true,
                       .activation = Activation::gelu_tanh,
                       .layer_types = full_after(LayerType::sliding, 6),
                       .window = 4096,
                       .window_rope_theta = 1e4,
                       .query_scalar = 256},
          .keys = common_keys({attention_bias_key,
                               window_key,
                               {"query_pre_attn_scalar", &Architecture::query_scalar},
                               {"final_logit_softcapping", &Architecture::logit_cap, true}}),
          .names = {.mlp_norm = "pre_feedforward_layernorm",
                    .attention_result_norm = "post_attention_layernorm",
                    .mlp_result_norm = "post_feedforward_layernorm"},
          .norm = FamilyDescription::Norm::rms_from_one,
          .scales_embedding = true,
          .activation_key = "hidden_activation",
          .listed_layers = LayerType::sliding,
          .period_key = "sliding_window_pattern",
          .multimodal_type = "gemma3",
          .multimodal_ties = true,
          .usual_padding_token = 0,
          .read_more = [](const Config& config, Architecture& model) {
            config.require_flag("use_bidirectional_attention", false);
            if (config.child("rope_parameters").child("sliding_attention").has("rope_theta")) return;
            model.window_rope_theta = config.positive("rope_local_base_freq", model.window_rope_theta);
          }};
}

}  // namespace tessera::families
