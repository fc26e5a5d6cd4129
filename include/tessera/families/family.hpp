#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "tessera/families/architecture.hpp"

// Each kind of language model as a description. The deck, the builder and config.json's reader and writer all follow
// it.
namespace tessera {

class Config;

// A number or a flag of an architecture.
using Field = std::variant<int64_t Architecture::*, double Architecture::*, bool Architecture::*>;

struct ConfigKey {
  const char* name;
  Field field;
  bool nullable = false;        // Null then stands for 0, and otherwise for the default.
  const char* alias = nullptr;  // transformers reads it too.
};

// Of modules in a Hugging Face folder. Those from `attention_norm` on lie within a block.
struct ModuleNames {
  const char *embedding = "model.embed_tokens", *blocks = "model.layers", *final_norm = "model.norm";
  const char* positions = nullptr;  // A learned table, in place of RoPE.
  // The norms before each branch, and those after it. Any may be absent.
  const char *attention_norm = "input_layernorm", *mlp_norm = "post_attention_layernorm";
  const char *attention_result_norm = nullptr, *mlp_result_norm = nullptr;
  // One name, where the parts are stored as one matrix.
  std::vector<const char*> qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
  std::vector<const char*> mlp_up = {"mlp.gate_proj", "mlp.up_proj"};
  const char *attention_out = "self_attn.o_proj", *mlp_down = "mlp.down_proj";
  // On disk. In memory a mixture is always `mlp`, and its experts' matrices are stacked.
  const char* mixture = "mlp";
  std::array<const char*, 3> expert = {"gate_proj", "up_proj", "down_proj"};
};

// A model_type of transformers. Several may share a Family, such as llama, qwen2 and qwen3.
struct FamilyDescription {
  const char *model_type, *class_name;
  // What transformers takes for absent keys. A size of 0 follows from the others.
  Architecture defaults;
  std::vector<ConfigKey> keys;
  ModuleNames names;

  enum class Norm : uint8_t { rms, rms_from_one, layer };  // The second multiplies by 1 + its weight.
  Norm norm{};
  bool norms_heads_together = false;  // qk_norm takes all of a token's queries as one vector, and so its keys.
  bool gates_attention = false;       // Each query head comes with a gate for its result.
  bool gates_mlp = true;              // Otherwise it has one GELU.
  bool always_biased = false;
  bool scales_embedding = false;  // By the square root of the width.
  bool stores_in_out = false;     // Matrices are transposed.

  const char* activation_key = "hidden_act";
  // What layer_types may list beside full attention. Without that, a window is for all layers.
  std::optional<LayerType> listed_layers;
  const char* period_key = nullptr;  // Without layer_types, the last layer of each such period has full attention.
  bool switches_window = false;      // By use_sliding_window.
  bool lists_rope_layers = false, lists_dense_layers = false;
  bool turns_part_of_heads = false;
  // Above 0: its only RoPE scaling is LongRoPE, whose original context has a key of its own with this default.
  int64_t longrope_context = 0;
  // The model_type that holds this one as its text_config, and whether that ties the head by default.
  const char* multimodal_type = nullptr;
  bool multimodal_ties = false;
  const char* published_code = nullptr;        // A class that auto_map may name, because transformers has the same.
  double usual_balance_weight = 0.001;         // For an absent router_aux_loss_coef.
  std::optional<int64_t> usual_padding_token;  // For an absent pad_token_id.

  // Reads and checks what the members above cannot say.
  void (*read_more)(const Config& config, Architecture& model) = nullptr;
};

std::span<const FamilyDescription> family_descriptions();

// The first of its family that can hold the model. Null if none can, which a deck refuses.
const FamilyDescription* find_description(const Architecture& model);
const FamilyDescription& description_of(const Architecture& model);
// The first of a family, whose structure all others of it share.
const FamilyDescription& description_of(Family family);

// Whether models of the family can differ in it.
bool varies(Family family, const Field& field);
// What config.json must show. Only Qwen3 has a norm of heads, and it has biases on all of attention or on none.
Architecture as_exported(Architecture model);
// Gives equal models equal values: patterns of layers are as short as can be, and what no layer uses is left out.
void simplify(Architecture& model);

}  // namespace tessera
