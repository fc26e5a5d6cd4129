#pragma once

#include "config.hpp"
#include "tessera/families/family.hpp"

namespace tessera::families {

// The keys that every type with RoPE has, and then `more`.
std::vector<ConfigKey> common_keys(std::vector<ConfigKey> more);

inline constexpr ConfigKey attention_bias_key{"attention_bias", &Architecture::attention_bias};
inline constexpr ConfigKey mlp_bias_key{"mlp_bias", &Architecture::mlp_bias};
inline constexpr ConfigKey window_key{"sliding_window", &Architecture::window, true};

// `period` layers, of which the last has full attention.
std::vector<LayerType> full_after(LayerType others, int64_t period);

FamilyDescription gpt2();
FamilyDescription llama();
FamilyDescription qwen2();
FamilyDescription qwen3();
FamilyDescription mistral();
FamilyDescription ministral();
FamilyDescription gemma3();
FamilyDescription olmo2();
FamilyDescription olmo3();
FamilyDescription smollm3();
FamilyDescription granite();
FamilyDescription phi3();
FamilyDescription qwen3_5();

}  // namespace tessera::families
