#include "descriptions.hpp"

namespace tessera::families {

FamilyDescription granite() {
  return {.model_type = "granite",
          .class_name = "GraniteForCausalLM",
          .defaults = {.family = Family::granite,
                       .layers = 32,
                       .width = 4096,
                       .heads = 32,
                       .ffn_width = 11008,
                       .vocab_size = 32000,
                       .context_length = 2048,
                       .rope_theta = 1e4,
                       .norm_epsilon = 1e-6,
                       .attention_multiplier = 1},
          .keys = common_keys({attention_bias_key,
                               mlp_bias_key,
                               {"attention_multiplier", &Architecture::attention_multiplier},
                               {"embedding_multiplier", &Architecture::embedding_multiplier},
                               {"residual_multiplier", &Architecture::residual_multiplier},
                               {"logits_scaling", &Architecture::logit_divisor}})};
}

}  // namespace tessera::families
