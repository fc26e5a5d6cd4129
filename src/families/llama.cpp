#include "descriptions.hpp"

namespace tessera::families {

FamilyDescription llama() {
  return {.model_type = "llama",
          .class_name = "LlamaForCausalLM",
          .defaults = {.family = Family::llama,
                       .layers = 32,
                       .width = 4096,
                       .heads = 32,
                       .ffn_width = 11008,
                       .vocab_size = 32000,
                       .context_length = 2048,
                       .rope_theta = 1e4,
                       .norm_epsilon = 1e-6},
          .keys = common_keys({attention_bias_key, mlp_bias_key})};
}

}  // namespace tessera::families
