#include "descriptions.hpp"

namespace tessera::families {

FamilyDescription smollm3() {
  return {.model_type = "smollm3",
          .class_name = "SmolLM3ForCausalLM",
          .defaults = {.family = Family::smollm3,
                       .layers = 36,
                       .width = 2048,
                       .heads = 16,
                       .kv_heads = 4,
                       .ffn_width = 11008,
                       .vocab_size = 128256,
                       .context_length = 32768,
                       .tie_embeddings = true,
                       .rope_theta = 2e6,
                       .norm_epsilon = 1e-6,
                       .rope_layers = {1, 1, 1, 0}},
          .keys = common_keys({attention_bias_key, mlp_bias_key, window_key}),
          .listed_layers = LayerType::sliding,
          .switches_window = true,
          .lists_rope_layers = true,
          .usual_padding_token = 128004,
          // Without layer_types, the window is for the layers without RoPE.
          .read_more = [](const Config& config, Architecture& model) {
            if (config.has("layer_types")) return;
            model.layer_types.clear();
            for (const int64_t turns : model.rope_layers)
              model.layer_types.push_back(turns != 0 ? LayerType::full : LayerType::sliding);
          }};
}

}  // namespace tessera::families
