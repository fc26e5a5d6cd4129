#include "descriptions.hpp"

namespace tessera::families {

FamilyDescription mistral() {
  return {.model_type = "mistral",
          .class_name = "MistralForCausalLM",
          .defaults = {.family = Family::mistral,
                       .layers = 32,
                       .width = 4096,
                       .heads = 32,
                       .kv_heads = 8,
                       .ffn_width = 14336,
                       .vocab_size = 32000,
                       .context_length = 131072,
                       .rope_theta = 1e4,
                       .norm_epsilon = 1e-6,
                       .layer_types = {LayerType::sliding},
                       .window = 4096},
          .keys = common_keys({window_key}),
          .multimodal_type = "mistral3",
          .multimodal_ties = true};
}

// transformers also takes a mistral with layer_types for this.
FamilyDescription ministral() {
  FamilyDescription type = mistral();
  type.model_type = "ministral";
  type.class_name = "MinistralForCausalLM";
  type.listed_layers = LayerType::sliding;
  return type;
}

}  // namespace tessera::families
