#include <algorithm>
#include <cmath>

#include "descriptions.hpp"
#include "tessera/core/error.hpp"

namespace tessera {
namespace {

bool same_in(const Field& field, const Architecture& one, const Architecture& other) {
  return std::visit([&](auto member) { return one.*member == other.*member; }, field);
}

bool has_key(const FamilyDescription& type, const Field& field) {
  return std::ranges::count(type.keys, field, &ConfigKey::field) > 0;
}

// Within its family, where the others tell the types apart.
bool can_hold(const FamilyDescription& type, const Architecture& model) {
  const std::array<Field, 6> optional = {&Architecture::qkv_bias,       &Architecture::qk_norm,
                                         &Architecture::attention_bias, &Architecture::mlp_bias,
                                         &Architecture::window,         &Architecture::normalizes_experts};
  const auto fits = [&](const Field& field) { return has_key(type, field) || same_in(field, model, type.defaults); };
  return std::ranges::all_of(optional, fits) && (type.listed_layers || model.layer_types.size() == 1) &&
         (type.defaults.experts > 0) == (model.experts > 0) &&
         (type.lists_dense_layers || model.expert_layers.size() == 1);
}

template <class T>
void shorten_pattern(std::vector<T>& pattern, int64_t layers) {
  std::vector<T> all(layers);
  for (int64_t layer = 0; layer < layers; ++layer) all[layer] = pattern[layer % pattern.size()];
  int64_t period = 1;
  while (!std::equal(all.begin() + period, all.end(), all.begin())) ++period;
  pattern.assign(all.begin(), all.begin() + period);
}

void simplify_experts(Architecture& model) {
  shorten_pattern(model.expert_layers, model.layers);
  if (model.experts == 0 || model.expert_layers == std::vector<int64_t>{0}) {
    model.experts = model.active_experts = model.expert_width = model.shared_expert_width = 0;
    model.normalizes_experts = true;
    model.expert_layers = {1};
    return;
  }
  if (model.expert_width == 0) model.expert_width = model.ffn_width;
  if (model.expert_layers.size() == 1) model.ffn_width = model.expert_width;
}

}  // namespace

std::vector<ConfigKey> families::common_keys(std::vector<ConfigKey> more) {
  more.insert(more.begin(), {{"num_hidden_layers", &Architecture::layers},
                             {"hidden_size", &Architecture::width},
                             {"num_attention_heads", &Architecture::heads},
                             {"num_key_value_heads", &Architecture::kv_heads, true},
                             {"head_dim", &Architecture::head_width},
                             {"intermediate_size", &Architecture::ffn_width},
                             {"vocab_size", &Architecture::vocab_size},
                             {"max_position_embeddings", &Architecture::context_length},
                             {"tie_word_embeddings", &Architecture::tie_embeddings},
                             {"rms_norm_eps", &Architecture::norm_epsilon}});
  return more;
}

std::vector<LayerType> families::full_after(LayerType others, int64_t period) {
  std::vector types(period, others);
  types.back() = LayerType::full;
  return types;
}

std::span<const FamilyDescription> family_descriptions() {
  using namespace families;
  static const std::vector all = {gpt2(),    llama(),     qwen2(),  qwen3(),   mixtral(),    qwen3_moe(),
                                  mistral(), ministral(), gemma3(), olmo2(),   olmo3(),      olmoe(),
                                  smollm3(), granite(),   phi3(),   qwen3_5(), qwen3_5_moe()};
  return all;
}

const FamilyDescription* find_description(const Architecture& model) {
  const Architecture shown = as_exported(model);
  for (const FamilyDescription& type : family_descriptions()) {
    if (type.defaults.family == model.family && can_hold(type, shown)) return &type;
  }
  return nullptr;
}

const FamilyDescription& description_of(const Architecture& model) {
  const FamilyDescription* type = find_description(model);
  if (type == nullptr) fail("no model_type can hold this architecture");
  return *type;
}

const FamilyDescription& description_of(Family family) {
  for (const FamilyDescription& type : family_descriptions()) {
    if (type.defaults.family == family) return type;
  }
  fail("a network has no family description");
}

bool varies(Family family, const Field& field) {
  const FamilyDescription& first = description_of(family);
  if (field == Field(&Architecture::rope_theta)) return first.names.positions == nullptr;
  if (field == Field(&Architecture::rope_fraction)) return first.turns_part_of_heads;
  if (field == Field(&Architecture::window_rope_theta)) return first.defaults.window_rope_theta > 0;
  const bool is_flag = std::holds_alternative<bool Architecture::*>(field);
  return std::ranges::any_of(family_descriptions(), [&](const FamilyDescription& type) {
    return type.defaults.family == family &&
           (has_key(type, field) || (is_flag && !same_in(field, type.defaults, first.defaults)));
  });
}

Architecture as_exported(Architecture model) {
  if (model.qk_norm && model.qkv_bias) model.attention_bias = std::exchange(model.qkv_bias, false);
  return model;
}

void simplify(Architecture& model) {
  if (model.window == 0) std::ranges::replace(model.layer_types, LayerType::sliding, LayerType::full);
  shorten_pattern(model.layer_types, model.layers);
  shorten_pattern(model.rope_layers, model.layers);
  if (std::ranges::count(model.layer_types, LayerType::sliding) == 0) model.window = 0;
  simplify_experts(model);
  if (model.attention_bias) model.qkv_bias = false;
  RopeScaling& scaling = model.rope_scaling;
  if (std::abs(scaling.attention_factor - scaling.implied_attention_factor()) < 1e-12) scaling.attention_factor = 0;
}

double RopeScaling::implied_attention_factor() const {
  if (factor <= 1 || (kind != Kind::yarn && kind != Kind::longrope)) return 1;
  if (kind == Kind::yarn) return 1 + 0.1 * std::log(factor);
  return std::sqrt(1 + std::log(factor) / std::log(static_cast<double>(std::max<int64_t>(original_context, 2))));
}

}  // namespace tessera
