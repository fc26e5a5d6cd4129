#include "expert_names.hpp"

#include <algorithm>
#include <charconv>

#include "model_files.hpp"
#include "multimodal.hpp"
#include "safetensors.hpp"
#include "tessera/families/family.hpp"
#include "tessera/hub/weights_fingerprint.hpp"

namespace tessera {
namespace {

constexpr const char *up_stack = "experts.gate_up_proj", *down_stack = "experts.down_proj";

// PREFIX.experts.NUMBER.MODULE.weight
struct ExpertName {
  std::string prefix;
  int64_t expert = 0;
  size_t part = 0;  // In ModuleNames::expert.
};

std::optional<ExpertName> parse_expert_name(const std::string& name) {
  constexpr std::string_view mark = ".experts.";
  const size_t at = name.find(mark);
  if (at == std::string::npos) return std::nullopt;
  uint16_t expert = 0;
  std::from_chars(name.data() + at + mark.size(), name.data() + name.size(), expert);
  for (const FamilyDescription& type : family_descriptions()) {
    for (size_t part = 0; part < type.names.expert.size(); ++part) {
      if (name.substr(at) == fmt::format("{}{}.{}.weight", mark, expert, type.names.expert[part]))
        return ExpertName{name.substr(0, at + 1), expert, part};
    }
  }
  return std::nullopt;
}

std::string in_memory_name(std::string name) {
  for (const FamilyDescription& type : family_descriptions()) {
    const std::string own = fmt::format(".{}.", type.names.mixture);
    if (const size_t at = name.find(own); at != std::string::npos) name.replace(at, own.size(), ".mlp.");
  }
  return name;
}

// `parts` matrices in turn make one expert's.
StoredWeight stacked(const std::map<int64_t, StoredWeight>& matrices, int64_t parts) {
  const StoredWeight& model = matrices.begin()->second;
  const int64_t count = round_up(matrices.rbegin()->first + 1, parts);
  for (int64_t index = 0; index < count; ++index) {
    if (!matrices.contains(index))
      refuse("{}: has tensor {}, but lacks a matrix of expert {} of that block", model.file, model.name, index / parts);
    const StoredWeight& own = matrices.at(index);
    if (own.shape.size() != 2 || own.shape != model.shape || element_count(own.shape) == 0)
      refuse("{}: tensor {} has shape {}, and {} has {}; a block's experts must be matrices of one shape", own.file,
             own.name, describe(own.shape), model.name, describe(model.shape));
  }
  const auto read = [all = std::make_shared<const std::map<int64_t, StoredWeight>>(matrices),
                     size = element_count(model.shape)](int64_t first, std::span<float> values) {
    while (!values.empty()) {
      const int64_t length = std::min(std::ssize(values), size - first % size);
      all->at(first / size).read(first % size, values.first(length));
      first += length;
      values = values.subspan(length);
    }
  };
  return {{count / parts, parts * model.shape[0], model.shape[1]},
          read,
          model.file,
          model.name + ", stacked with the other experts',"};
}

StoredWeight matrix_in(const StoredWeight& stack, int64_t index, int64_t parts) {
  const Shape shape{stack.shape[1] / parts, stack.shape[2]};
  return {shape, [read = stack.read, start = index * element_count(shape)](int64_t first, std::span<float> values) {
            read(start + first, values);
          }};
}

}  // namespace

void record_stacked_experts(const std::filesystem::path& folder, ModelFiles& files) {
  // Weights that cannot be read are refused when they are loaded.
  if (is_bare_weights(folder) || weights_fingerprint({.init_from = folder}).empty()) return;
  for (const auto& file : open_safetensors_folder(folder)) {
    for (const auto& [name, entry] : file->entries()) {
      if (name.ends_with(down_stack) && !is_other_tensor(name, false)) files[stacked_experts_mark] = "true";
    }
  }
}

void stack_experts(StoredWeights& weights) {
  std::map<std::string, std::map<int64_t, StoredWeight>> stacks;
  const auto put = [](auto& into, const auto& key, const StoredWeight& weight) {
    const auto [first, is_new] = into.emplace(key, weight);
    if (!is_new) refuse("{}: tensor {} is stored a second time as {}", weight.file, weight.name, first->second.name);
  };
  for (const auto& [stored, weight] : std::exchange(weights, {})) {
    const std::string name = in_memory_name(stored);
    const std::optional<ExpertName> own = parse_expert_name(name);
    if (!own) {
      put(weights, name, weight);
    } else if (own->part == 2) {
      put(stacks[own->prefix + down_stack], own->expert, weight);
    } else {
      put(stacks[own->prefix + up_stack], 2 * own->expert + static_cast<int64_t>(own->part), weight);
    }
  }
  for (const auto& [name, matrices] : stacks) put(weights, name, stacked(matrices, name.ends_with(up_stack) ? 2 : 1));
}

void unstack_experts(const Architecture& model, StoredWeights& weights) {
  const ModuleNames& names = description_of(model).names;
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    if (!model.is_sparse(layer)) continue;
    const auto take = [&](const char* leaf) {
      return std::move(weights.extract(fmt::format("{}.{}.mlp.{}", names.blocks, layer, leaf)).mapped());
    };
    const std::string prefix = fmt::format("{}.{}.{}.", names.blocks, layer, names.mixture);
    const StoredWeight router = take("gate.weight"), up = take(up_stack), down = take(down_stack);
    weights[prefix + "gate.weight"] = router;
    for (int64_t expert = 0; expert < model.experts; ++expert) {
      const auto name = [&](size_t part) {
        return fmt::format("{}experts.{}.{}.weight", prefix, expert, names.expert.at(part));
      };
      weights[name(0)] = matrix_in(up, 2 * expert, 2);
      weights[name(1)] = matrix_in(up, 2 * expert + 1, 2);
      weights[name(2)] = matrix_in(down, expert, 1);
    }
  }
}

}  // namespace tessera
