#pragma once

#include "config.hpp"
#include "tessera/families/family.hpp"

namespace tessera::families {

// The keys that every type with RoPE has, and then `more`.
std::vector<ConfigKey> common_keys(std::vector<ConfigKey> more);

inline constexpr ConfigKey attention_bias_key{"attention_bias", &Architecture::attention_bias};
inline constexpr ConfigKey mlp_bias_key{"mlp_bias", &Architecture::mlp_bias};
inline constexpr ConfigKey window_key{"sliding_window", &Architecture::window, true};
inline constexpr ConfigKey experts_key{"num_experts", &Architecture::experts, false, "num_local_experts"};
inline constexpr ConfigKey active_experts_key{"num_experts_per_tok", &Architecture::active_experts};
inline constexpr ConfigKey expert_width_key{"moe_intermediate_size", &Architecture::expert_width};
inline constexpr ConfigKey normalizes_experts_key{"norm_topk_prob", &Architecture::normalizes_experts};

// `period` layers, of which the last has full attention.
std::vector<LayerType> full_after(LayerType others, int64_t period);

FamilyDescription gpt2();
FamilyDescription llama();
FamilyDescription qwen2();
FamilyDescription qwen3();
FamilyDescription qwen3_moe();
FamilyDescription mixtral();
FamilyDescription mistral();
FamilyDescription ministral();
FamilyDescription gemma3();
FamilyDescription olmo2();
FamilyDescription olmo3();
FamilyDescription olmoe();
FamilyDescription smollm3();
FamilyDescription granite();
FamilyDescription phi3();
FamilyDescription qwen3_5();
FamilyDescription qwen3_5_moe();

}  // namespace tessera::families
