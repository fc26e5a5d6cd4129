#include <algorithm>
#include <nlohmann/json.hpp>

#include "descriptions.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/json.hpp"
#include "tessera/core/overloaded.hpp"
#include "tessera/families/huggingface_config.hpp"

namespace tessera {
namespace {

constexpr int64_t most_layers = 4096;

void read_key(const Config& config, const ConfigKey& key, Architecture& model) {
  const bool is_null = key.nullable && config.mentions(key.name) && !config.has(key.name);
  const Overloaded read{[&](bool& flag) { flag = config.flag(key.name, flag); },
                        [&](double& number) { number = is_null ? 0 : config.positive(key.name, number); },
                        [&](int64_t& size) {
                          const char* alias = key.alias != nullptr ? key.alias : key.name;
                          size = is_null ? 0 : config.size(key.name, config.size(alias, size));
                          if (config.size(alias, size) != size)
                            config.reject(alias, fmt::format("it contradicts {}, which is {}", key.name, size));
                        }};
  std::visit([&](auto member) { read(model.*member); }, key.field);
  if (model.layers > most_layers) config.reject(key.name, fmt::format("the limit is {}", most_layers));
}

Activation read_activation(const Config& config, const FamilyDescription& type) {
  if (!config.has(type.activation_key)) return type.defaults.activation;
  using enum Activation;
  constexpr std::array meanings = {gelu_tanh, gelu_tanh, gelu_tanh, silu, silu, gelu, relu};
  std::vector<std::string_view> names = {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"};
  if (type.gates_mlp) names.insert(names.end(), {"silu", "swish", "gelu", "relu"});
  const Activation named = meanings.at(config.choice(type.activation_key, names));
  return type.gates_mlp ? named : type.defaults.activation;
}

void read_layer_types(const Config& config, const FamilyDescription& type, Architecture& model) {
  if (type.lists_rope_layers && config.has("no_rope_layers")) {
    model.rope_layers = config.switches("no_rope_layers", model.layers);
  } else if (type.lists_rope_layers) {
    model.rope_layers.assign(std::min(config.size("no_rope_layer_interval", 4), model.layers + 1), 1);
    model.rope_layers.back() = 0;
  }
  const bool switched_off = type.switches_window && !config.flag("use_sliding_window", false);
  if (switched_off) model.window = 0;
  if (!type.listed_layers) return;
  const LayerType other = *type.listed_layers;
  if (!config.has("layer_types")) {
    if (type.period_key != nullptr && config.has(type.period_key))
      model.layer_types = families::full_after(other, std::min(config.size(type.period_key, 0), model.layers + 1));
    return;
  }
  model.layer_types.clear();
  for (const size_t index :
       config.choices("layer_types", {layer_type_names[0], layer_type_names[static_cast<int>(other)]}, model.layers))
    model.layer_types.push_back(index == 0 ? LayerType::full : other);
  if (model.window == 0 && std::ranges::count(model.layer_types, LayerType::sliding) > 0)
    config.reject("layer_types", switched_off ? "use_sliding_window is not true" : "there is no sliding_window");
}

void read_experts(const Config& config, const FamilyDescription& type, Architecture& model) {
  if (model.active_experts > model.experts)
    config.reject("num_experts_per_tok",
                  fmt::format("a token cannot take {} of {} experts", model.active_experts, model.experts));
  if (!type.lists_dense_layers) return;
  const int64_t step = config.size("decoder_sparse_step", 1);
  const std::vector<int64_t> dense = config.counts("mlp_only_layers");
  model.expert_layers.resize(model.layers);
  for (int64_t layer = 0; layer < model.layers; ++layer)
    model.expert_layers[layer] = (layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0 ? 1 : 0;
}

void require_standard_code(const Config& config, const FamilyDescription& type) {
  config.require_flag("add_cross_attention", false);
  config.require_flag("is_causal", true);
  if (config.has("quantization_config")) {
    config.reject("quantization_config", "Tessera cannot train quantised weights: use the fp32, fp16 or bf16 model");
  }
  if (config.has("configuration_files")) {
    config.reject("configuration_files", "copy the one of these that is meant over this file, without that key");
  }
  if (config.has("per_layer_config")) config.reject("per_layer_config", "Tessera needs the same sizes in all layers");
  const Config code = config.child("auto_map");
  // A fine-tune's copy names the repository first.
  const bool known = type.published_code != nullptr && code.text("AutoModelForCausalLM").ends_with(type.published_code);
  if ((code.has("AutoModelForCausalLM") && !known) || code.has("AutoModel")) {
    config.reject("auto_map",
                  "Tessera cannot run a model's own code. If that computes what transformers does for this "
                  "model_type, remove the key");
  }
}

Architecture read_text_model(const Config& config, const FamilyDescription& type) {
  require_standard_code(config, type);
  Architecture model = type.defaults;
  for (const ConfigKey& key : type.keys) read_key(config, key, model);
  if (model.kv_heads == 0) model.kv_heads = model.heads;
  if (model.heads % model.kv_heads != 0)
    config.reject("num_key_value_heads", fmt::format("it must divide the {} attention heads", model.heads));
  if (model.head_width == 0) model.head_width = model.width / model.heads;
  model.activation = read_activation(config, type);
  read_layer_types(config, type, model);
  read_experts(config, type, model);
  if (type.names.positions == nullptr) read_rope(config, type, model);
  if (type.read_more != nullptr) type.read_more(config, model);
  simplify(model);
  return model;
}

const FamilyDescription* wrapped_by(const Config& config) {
  for (const FamilyDescription& type : family_descriptions()) {
    if (type.multimodal_type != nullptr && config.text("model_type") == type.multimodal_type) return &type;
  }
  return nullptr;
}

const FamilyDescription& type_of(const Config& config) {
  std::vector<std::string_view> names;
  for (const FamilyDescription& type : family_descriptions()) names.emplace_back(type.model_type);
  // These are listed for the message alone.
  for (const FamilyDescription& type : family_descriptions()) {
    if (type.multimodal_type != nullptr && std::ranges::count(names, config.text("model_type")) == 0 &&
        config.text("model_type") != type.multimodal_type && std::ranges::count(names, type.multimodal_type) == 0)
      names.emplace_back(type.multimodal_type);
  }
  const bool ministral = config.text("model_type") == "mistral" && config.has("layer_types");
  return family_descriptions()[ministral ? std::ranges::find(names, "ministral") - names.begin()
                                         : config.choice("model_type", names)];
}

Config parse(const std::string& text, const std::string& file) { return {parse_json_object(text, file), file + ": "}; }

}  // namespace

Architecture parse_huggingface_config(const std::string& text, const std::string& file) {
  const Config config = parse(text, file);
  const FamilyDescription* inner = wrapped_by(config);
  if (inner == nullptr) return read_text_model(config, type_of(config));
  require_standard_code(config, *inner);
  const Config own = config.child("text_config");
  if (own.empty()) config.reject("text_config", "it must describe the text model");
  Architecture model = read_text_model(own, own.has("model_type") ? type_of(own) : *inner);
  if (model.logit_cap > 0)
    own.reject("final_logit_softcapping", "transformers applies it only to a text model on its own");
  model.tie_embeddings = config.flag("tie_word_embeddings", model.tie_embeddings || inner->multimodal_ties);
  return model;
}

bool is_multimodal_config(const std::string& text, const std::string& file) {
  return wrapped_by(parse(text, file)) != nullptr;
}

TrainingHints training_hints(const std::string& text, const std::string& file) {
  const Config whole = parse(text, file);
  const FamilyDescription* inner = wrapped_by(whole);
  const Config config = inner != nullptr ? whole.child("text_config") : whole;
  const FamilyDescription& type = inner != nullptr ? *inner : type_of(config);
  TrainingHints hints;
  if (config.has("initializer_range")) hints.init_std = config.positive("initializer_range");
  if (type.defaults.experts > 0 && config.flag("output_router_logits", false))
    hints.balance_weight = config.number("router_aux_loss_coef", type.usual_balance_weight);
  // GPT-2's embedding has no padding_idx. PyTorch counts a negative one from the end.
  const auto padding = config.mentions("pad_token_id") ? config.integer("pad_token_id") : type.usual_padding_token;
  const int64_t vocabulary = config.size("vocab_size", type.defaults.vocab_size);
  if (type.defaults.family != Family::gpt2 && padding && *padding >= -vocabulary && *padding < vocabulary)
    hints.padding_token = (*padding + vocabulary) % vocabulary;
  // All of GPT-2's published configurations have them.
  for (const char* key : {"attention_dropout", "resid_pdrop", "embd_pdrop"}) {
    if (type.defaults.family != Family::gpt2 && config.number(key, 0) > 0) hints.dropouts.emplace_back(key);
  }
  return hints;
}

}  // namespace tessera
