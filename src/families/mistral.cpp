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

// It is of the llama family, so that a llama with experts can be exported.
FamilyDescription mixtral() {
  FamilyDescription type = mistral();
  type.model_type = "mixtral";
  type.class_name = "MixtralForCausalLM";
  Architecture& sizes = type.defaults;
  sizes.family = Family::llama;
  sizes.rope_theta = 1e6;
  sizes.norm_epsilon = 1e-5;
  sizes.window = 0;
  sizes.experts = 8;
  sizes.active_experts = 2;
  type.keys.insert(type.keys.end(),
                   {{"num_local_experts", &Architecture::experts, false, "num_experts"}, active_experts_key});
  type.names.mixture = "block_sparse_moe";
  type.names.expert = {"w1", "w3", "w2"};
  type.multimodal_type = nullptr;
  type.read_more = [](const Config& config, Architecture& /*model*/) {
    if (config.number("router_jitter_noise", 0) > 0) config.reject("router_jitter_noise", "Tessera supports only 0");
  };
  return type;
}

}  // namespace tessera::families
