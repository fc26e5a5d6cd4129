#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "tessera/core/shape.hpp"

namespace tessera {

enum class Family : uint8_t {
  gpt2,
  llama,
  mistral,
  gemma3,
  olmo2,
  olmo3,
  olmoe,
  smollm3,
  granite,
  phi3,
  qwen3_5,
  network
};

// How the rotary frequencies are stretched for a longer context.
struct RopeScaling {
  enum class Kind : uint8_t { none, linear, llama3, yarn, longrope };
  Kind kind{};
  double factor = 1;
  double low_frequency_factor = 1, high_frequency_factor = 4;  // Llama 3's.
  int64_t original_context = 0;
  double beta_fast = 32, beta_slow = 1;  // YaRN's, like the next.
  bool truncate = true;
  double attention_factor = 0;                      // On cosines and sines. 0 for the one that the factor implies.
  std::vector<double> short_factors, long_factors;  // LongRoPE's, one for each pair of features.

  double implied_attention_factor() const;
  bool operator==(const RopeScaling&) const = default;
};

enum class Activation : uint8_t { silu, gelu_tanh, gelu, relu };
// How a block mixes its tokens: by attention, by attention within a window, or by Gated DeltaNet.
enum class LayerType : uint8_t { full, sliding, linear };

// The value of one of a layer's keys. A string is a keyword, a list of names, `auto` or `none`.
using Attribute = std::variant<bool, int64_t, double, std::vector<int64_t>, std::vector<double>, std::string>;

// A [layer.NAME] section with its defaults filled in.
struct Layer {
  std::string name;
  std::string type;                             // The name of a LayerKind.
  std::vector<std::string> inputs;              // Earlier layers' names, or `input`.
  std::map<std::string, Attribute> attributes;  // One for each key of its type.
  std::string origin;                           // For messages. It takes no part in comparisons.

  bool operator==(const Layer& other) const {
    return name == other.name && type == other.type && inputs == other.inputs && attributes == other.attributes;
  }
};

enum class LossKind : uint8_t { cross_entropy, mse, l1, relative_l2 };
constexpr bool is_regression(LossKind loss) { return loss != LossKind::cross_entropy; }

struct Network {
  std::vector<Layer> layers;
  LossKind loss{};
  Shape input_shape, target_shape;  // Of one sample, channels first. A classifier's one class number has no dimension.
  bool fixed_grid = false;          // The layers hold sizes that suit only this input_shape.
  bool operator==(const Network&) const = default;
};

// All that decides which tensors a model has and what it computes with them. A language model's family says which of
// these it can vary, and holds the rest.
struct Architecture {
  Family family{};
  int64_t layers = 0, width = 0, heads = 0, kv_heads = 0, head_width = 0, ffn_width = 0;
  int64_t vocab_size = 0, context_length = 0;
  bool qkv_bias = false;
  bool tie_embeddings = false;
  double rope_theta = 0, norm_epsilon = 0;
  bool qk_norm = false;
  RopeScaling rope_scaling;
  Network network;  // All that a network has, beside its family and `layers`, which counts them.

  bool attention_bias = false, mlp_bias = false;  // On all projections of each.
  Activation activation{};                        // Of a gated MLP, and of DeltaNet's convolution.
  // These two repeat over the layers.
  std::vector<LayerType> layer_types = {LayerType::full};
  std::vector<int64_t> rope_layers = {1};  // 0 where a layer has no RoPE.
  int64_t window = 0;                      // 0 if no layer slides.
  double window_rope_theta = 0;            // Above 0: the sliding layers' RoPE, which is never scaled.
  double rope_fraction = 1;                // The share of a head that it turns.
  int64_t query_scalar = 0;                // Above 0: scores are divided by its square root.
  double attention_multiplier = 0;         // Above 0: scores are multiplied by it.
  double embedding_multiplier = 1, residual_multiplier = 1, logit_divisor = 1;
  double logit_cap = 0;
  int64_t linear_key_heads = 0, linear_value_heads = 0, linear_key_width = 0, linear_value_width = 0, linear_taps = 0;
  double qkv_clip = 0;
  int64_t experts = 0, active_experts = 0, expert_width = 0, shared_expert_width = 0;
  bool normalizes_experts = true;
  std::vector<int64_t> expert_layers = {1};  // It repeats, with 0 where a layer has a plain MLP.

  LayerType layer_type(int64_t layer) const { return layer_types[layer % layer_types.size()]; }
  bool has_rope(int64_t layer) const { return rope_layers[layer % rope_layers.size()] != 0; }
  bool is_sparse(int64_t layer) const { return experts > 0 && expert_layers[layer % expert_layers.size()] != 0; }
  int64_t rope_width() const { return static_cast<int64_t>(static_cast<double>(head_width) * rope_fraction); }
  bool operator==(const Architecture&) const = default;
};

}  // namespace tessera
