#include "descriptions.hpp"

namespace tessera::families {

FamilyDescription phi3() {
  return {.model_type = "phi3",
          .class_name = "Phi3ForCausalLM",
          .defaults = {.family = Family::phi3,
                       .layers = 32,
                       .width = 3072,
                       .heads = 32,
                       .ffn_width = 8192,
                       .vocab_size = 32064,
                       .context_length = 4096,
                       .rope_theta = 1e4,
                       .norm_epsilon = 1e-5,
                       .layer_types = {LayerType::sliding}},
          .keys = common_keys({window_key}),
          .names = {.qkv = {"self_attn.qkv_proj"}, .mlp_up = {"mlp.gate_up_proj"}},
          .turns_part_of_heads = true,
          .longrope_context = 4096,
          .published_code = "modeling_phi3.Phi3ForCausalLM",
          .usual_padding_token = 32000};
}

}  // namespace tessera::families
