#include "adapter.hpp"

#include <algorithm>
#include <cmath>
#include <memory>
#include <nlohmann/json.hpp>

#include "model_files.hpp"
#include "multimodal.hpp"
#include "safetensors_weights.hpp"
#include "tessera/checkpoint/checkpoint_reader.hpp"
#include "tessera/core/json.hpp"
#include "tessera/models/lora.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

json read_adapter_config(const fs::path& folder) {
  const fs::path file = folder / adapter_config_file;
  if (!fs::exists(file)) refuse("{}: has no {}, which a PEFT adapter needs", folder.string(), adapter_config_file);
  return parse_json_object(read_file(file, largest_config), file.string());
}

bool is_set(const json& value) { return !value.is_null() && !value.empty() && value != false; }

// Variants that later versions of PEFT add have keys of the last two forms.
bool changes_the_method(const std::string& key, const json& value) {
  if (key == "peft_type") return value != "LORA";
  if (key == "task_type") return !value.is_null() && value != "CAUSAL_LM";
  if (key == "bias") return !value.is_null() && value != "none";
  // The other starts also change the base's weights.
  if (key == "init_lora_weights")
    return value.is_string() && value != "gaussian" && value != "eva" && value != "orthogonal";
  if (key == "use_rslora" || key == "eva_config" || key == "runtime_config") return false;
  const std::array others = {"lora_bias",         "rank_pattern",           "alpha_pattern", "trainable_token_indices",
                             "layer_replication", "alora_invocation_tokens"};
  return is_set(value) && (std::ranges::count(others, key) > 0 || key.starts_with("use_") || key.ends_with("_config"));
}

LoraSettings settings_in(const json& config, const std::string& file) {
  if (!config.contains("peft_type")) refuse("{}: lacks peft_type, so it is not a PEFT adapter's", file);
  if (is_set(json_member(config, "target_parameters"))) {
    refuse(
        "{}: target_parameters is set, which adapts experts or routers, and Tessera adapts only linear modules. Merge "
        "the adapter with PEFT's merge_and_unload(), and save_pretrained() the result to a new folder",
        file);
  }
  for (const auto& [key, value] : config.items()) {
    if (!changes_the_method(key, value)) continue;
    refuse(
        "{}: {} is {}, and Tessera applies only plain LoRA. Merge the adapter with PEFT's merge_and_unload(), and "
        "save_pretrained() the result to a new folder",
        file, key, value.dump().substr(0, 80));
  }
  const json rank = config.value("r", json(8)), alpha = config.value("lora_alpha", json(8));
  if (!rank.is_number_unsigned() || rank == 0 || rank > 1 << 14)
    refuse("{}: r is {}, which is not a rank", file, rank.dump());
  if (!alpha.is_number() || alpha <= 0)
    refuse("{}: lora_alpha is {}, and must be a number above 0", file, alpha.dump());
  const json dropout = config.value("lora_dropout", json(0));
  if (!dropout.is_number() || dropout < 0 || dropout >= 1)
    refuse("{}: lora_dropout is {}, and must be at least 0 and below 1", file, dropout.dump());
  return {.rank = rank, .alpha = alpha, .dropout = dropout, .rslora = is_set(json_member(config, "use_rslora"))};
}

// PEFT names an adapted module's own weight `base_layer`.
std::string name_in_model(const StoredWeight& stored) {
  std::string name = stored.name;
  if (name.starts_with(peft_prefix)) name.erase(0, std::string_view(peft_prefix).size());
  constexpr std::string_view wrapped = ".base_layer";
  if (const size_t at = name.find(wrapped); at != std::string::npos) name.erase(at, wrapped.size());
  if (name.find(".lora_") != std::string::npos && !adapted_module(name))
    refuse("{}: tensor {} is not an adapter of a projection, which is all that Tessera applies", stored.file,
           stored.name);
  return text_model_name(name);
}

// Fills in the targets and what it trained whole.
void survey(Adapter& adapter) {
  LoraSettings& settings = adapter.settings;
  settings.targets.clear();
  settings.also_train.clear();
  for (const auto& [name, weight] : adapter.tensors) {
    const std::optional<std::string> module = adapted_module(name);
    if (!module) {
      settings.also_train.push_back(name);
      continue;
    }
    const bool is_a = name == lora_a_name(*module);
    const std::string other = is_a ? lora_b_name(*module) : lora_a_name(*module);
    if (!adapter.tensors.contains(other)) refuse("{}: has {}, but not {}", weight.file, name, other);
    if (weight.shape.size() != 2 || weight.shape[is_a ? 0 : 1] != settings.rank) {
      refuse("{}: tensor {} has shape {}, but the adapter's rank is {}", weight.file, weight.name,
             describe(weight.shape), settings.rank);
    }
    if (is_a) settings.targets.push_back(*module);
  }
  if (settings.targets.empty()) refuse("{}: holds no LoRA tensors", adapter.source);
}

// Tessera applies every adapter in the file, and PEFT only those that these lists select.
void require_selected(const json& config, const std::string& file, const std::string& module) {
  const auto names_it = [&](const json& name) {
    return name.is_string() && ("." + module).ends_with("." + text_model_name(name.get<std::string>()));
  };
  const auto is_its_layer = [&](const json& layer) {
    return module.find("." + layer.dump() + ".") != std::string::npos;
  };
  const json targets = json_member(config, "target_modules"), excluded = json_member(config, "exclude_modules");
  const json layers = json_member(config, "layers_to_transform");
  const bool named_in_full =
      std::ranges::count(targets, json(module)) + std::ranges::count(targets, json(multimodal_module_name(module))) > 0;
  const char* key = nullptr;
  if (is_set(layers) && !named_in_full && std::ranges::none_of(layers, is_its_layer)) key = "layers_to_transform";
  if (targets.is_array() && std::ranges::none_of(targets, names_it)) key = "target_modules";
  if (excluded.is_array() && std::ranges::any_of(excluded, names_it)) key = "exclude_modules";
  if (key == nullptr) return;
  refuse("{}: {} is {}, which leaves out {}, although the folder has an adapter for it", file, key,
         config[key].dump().substr(0, 80), module);
}

// Whole, as [rows, columns] or transposed.
std::vector<float> read_matrix(const StoredWeight& weight, bool transposed) {
  std::vector<float> stored(element_count(weight.shape));
  weight.read(0, stored);
  if (!transposed) return stored;
  std::vector<float> turned(stored.size());
  const int64_t rows = weight.shape[0], columns = weight.shape[1];
  for (int64_t index = 0; index < rows * columns; ++index)
    turned[index % columns * rows + index / columns] = stored[index];
  return turned;
}

// weight + scale * left right. The factors are read at the first use, and dropped after the last element.
struct MergedWeight {
  StoredWeight weight, a, b;
  float scale;
  bool in_out;
  std::vector<float> left, right;

  void operator()(int64_t first, std::span<float> values) {
    weight.read(first, values);
    if (left.empty()) {
      left = read_matrix(in_out ? a : b, in_out);
      right = read_matrix(in_out ? b : a, in_out);
    }
    const int64_t columns = weight.shape[1], rank = a.shape[0], end = first + std::ssize(values);
#pragma omp parallel for
    for (int64_t row = first / columns; row < ceil_divide(end, columns); ++row) {
      const Range own = intersect({first - row * columns, end - row * columns}, {0, columns});
      std::vector<float> sums(own.size());
      for (int64_t term = 0; term < rank; ++term) {
        const float factor = left[row * rank + term], *across = &right[term * columns + own.begin];
#pragma omp simd
        for (size_t column = 0; column < sums.size(); ++column) sums[column] += factor * across[column];
      }
      for (int64_t column = 0; column < own.size(); ++column)
        values[row * columns + own.begin + column - first] += scale * sums[column];
    }
    if (end == element_count(weight.shape)) left = right = std::vector<float>();
  }
};

std::string module_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }
std::string last_part(const std::string& module) { return module.substr(module.rfind('.') + 1); }

// Servers expect short names such as q_proj, which stand for every module that ends so.
std::set<std::string> shortened(const std::vector<std::string>& targets, const StoredWeights& all) {
  const std::set<std::string> full(targets.begin(), targets.end());
  std::set<std::string> partly_adapted, names;
  for (const auto& [name, weight] : all) {
    if (!full.contains(module_of(name))) partly_adapted.insert(last_part(module_of(name)));
  }
  for (const std::string& module : full)
    names.insert(partly_adapted.contains(last_part(module)) ? module : last_part(module));
  return names;
}

}  // namespace

bool has_adapter(const fs::path& folder) {
  return std::ranges::any_of(std::array{adapter_config_file, adapter_weights_file, "adapter_model.bin"},
                             [&](const char* name) { return fs::exists(folder / name); });
}

std::string base_named_by_adapter(const fs::path& folder) {
  const json name = json_member(read_adapter_config(folder), "base_model_name_or_path");
  return name.is_string() ? name.get<std::string>() : "";
}

Adapter read_adapter(const fs::path& folder) {
  const json config = read_adapter_config(folder);
  Adapter adapter{folder, settings_in(config, folder / adapter_config_file)};
  if (!fs::exists(folder / adapter_weights_file)) {
    refuse("{}: has no {}. Tessera reads no pickles; save the adapter with safe_serialization=True", folder.string(),
           adapter_weights_file);
  }
  for (const auto& [name, weight] : weights_in_file(std::make_shared<SafetensorsFile>(folder / adapter_weights_file)))
    adapter.tensors[name_in_model(weight)] = weight;
  survey(adapter);
  for (const std::string& module : adapter.settings.targets)
    require_selected(config, folder / adapter_config_file, module);
  return adapter;
}

std::optional<Adapter> adapter_in_checkpoint(const fs::path& file) {
  const CheckpointReader reader(file);
  Adapter adapter{file, lora_settings(reader.header().deck)};
  if (adapter.settings.rank == 0) return std::nullopt;
  const StoredWeights all = checkpoint_weights(file);
  for (const StoredTensor& tensor : reader.index().members(group_of(weights_slot)))
    adapter.tensors[tensor.name] = all.at(tensor.name);
  survey(adapter);
  return adapter;
}

std::optional<Adapter> pretrained_adapter(const Pretrained& source) {
  std::optional<Adapter> own = fs::is_directory(source.base) ? std::nullopt : adapter_in_checkpoint(source.base);
  if (source.adapter.empty()) return own;
  if (own)
    refuse("{}: has adapters of its own, so {} cannot go on top of it", source.base.string(), source.adapter.string());
  return read_adapter(source.adapter);
}

bool unties_embeddings(const Adapter& adapter) {
  const StoredWeights& tensors = adapter.tensors;
  if (tensors.contains(lora_a_name("lm_head"))) return true;
  const auto embedding = std::ranges::find_if(tensors, is_embedding, &StoredWeights::value_type::first);
  const auto head = tensors.find(head_tensor);
  if (embedding == tensors.end() || head == tensors.end()) return embedding != head;
  return !hold_the_same(embedding->second, head->second);
}

void apply_adapter(const Adapter& adapter, StoredWeights& weights) {
  for (const auto& [name, weight] : adapter.tensors) weights[name] = weight;
}

void merge_adapters(StoredWeights& weights, double scale, Family family) {
  const bool gpt2 = family == Family::gpt2;
  for (const auto& [name, a] : weights) {
    const std::optional<std::string> module = adapted_module(name);
    if (!module || name != lora_a_name(*module)) continue;
    const auto weight = weights.find(*module + ".weight");
    if (weight == weights.end()) {
      refuse(
          "{}: tensor {} adapts a module that the model lacks, or that is no part of its text model. In that case, "
          "merge the adapter with PEFT's merge_and_unload()",
          a.file, a.name);
    }
    const StoredWeight& b = weights.at(lora_b_name(*module));
    const bool in_out = gpt2 && weight->first != head_tensor;
    const Shape product = in_out ? Shape{a.shape[1], b.shape[0]} : Shape{b.shape[0], a.shape[1]};
    if (product != weight->second.shape) {
      refuse("{}: tensor {} adapts a weight of shape {}, and the model's has {}; is it for another base model?", a.file,
             a.name, describe(product), describe(weight->second.shape));
    }
    weight->second.read = MergedWeight{weight->second, a, b, static_cast<float>(scale), in_out};
  }
  std::erase_if(weights, [](const auto& weight) { return adapted_module(weight.first).has_value(); });
}

PeftFiles peft_files(const Adapter& adapter, const StoredWeights& all, const Architecture& model,
                     const std::string& base_name, bool multimodal) {
  const LoraSettings& settings = adapter.settings;
  StoredWeights tensors = adapter.tensors;
  std::set<std::string> saved;  // PEFT replaces whole modules.
  for (const std::string& name : settings.also_train) {
    if (std::ranges::count(settings.targets, module_of(name)) > 0) {
      refuse(
          "{}: lora.also_train trained {} beside an adapter, which a PEFT folder cannot hold; export without --adapter",
          adapter.source, name);
    }
    const auto lies_deeper = [&](const auto& other) {
      return module_of(other.first).starts_with(module_of(name) + ".");
    };
    if (std::ranges::any_of(all, lies_deeper)) {
      refuse(
          "{}: lora.also_train trained {}, which PEFT cannot hold apart from the modules within {}; export without "
          "--adapter",
          adapter.source, name, module_of(name));
    }
    saved.insert(module_of(name));
    if (!model.tie_embeddings || !is_embedding(name)) continue;
    saved.insert(module_of(head_tensor));
    tensors[head_tensor] = all.at(name);
  }
  for (const auto& [name, weight] : all) {
    if (saved.contains(module_of(name))) tensors[name] = weight;
  }
  // A vision tower has modules of the same short names, and PEFT would take some for experts.
  const auto named = [&](const std::string& name) { return multimodal ? multimodal_module_name(name) : name; };
  const auto all_named = [&](const auto& names) {
    std::set<std::string> list;
    std::ranges::transform(names, std::inserter(list, list.end()), named);
    return list;
  };
  const bool whole_alpha = settings.alpha == std::floor(settings.alpha);
  const json config = {{"peft_type", "LORA"},
                       {"task_type", "CAUSAL_LM"},
                       {"base_model_name_or_path", base_name},
                       {"r", settings.rank},
                       {"lora_alpha", whole_alpha ? json(static_cast<int64_t>(settings.alpha)) : json(settings.alpha)},
                       {"lora_dropout", settings.dropout},
                       {"use_rslora", settings.rslora},
                       {"target_modules", multimodal || model.experts > 0 ? all_named(settings.targets)
                                                                          : shortened(settings.targets, all)},
                       {"modules_to_save", saved.empty() ? json() : json(all_named(saved))},
                       {"fan_in_fan_out", model.family == Family::gpt2},
                       {"bias", "none"},
                       {"inference_mode", true}};
  PeftFiles files{config.dump(2, ' ', false, json::error_handler_t::replace) + "\n"};
  for (const auto& [name, weight] : tensors) files.tensors[peft_prefix + named(name)] = weight;
  return files;
}

}  // namespace tessera
