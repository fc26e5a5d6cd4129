#include <algorithm>

#include "adapter.hpp"
#include "model_files.hpp"
#include "safetensors_weights.hpp"
#include "tessera/checkpoint/state_subset.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/hub/pretrained.hpp"
#include "tessera/models/lora.hpp"
#include "tessera/models/model.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

bool state_has(const StateShards& state, const std::string& name) {
  return std::ranges::count(state.tensors(), name, &StoredTensor::name) > 0;
}

// A run's adapters stay relative to the base, so that they can be exported alone.
void require_continuable(const Adapter& adapter, const LoraSettings& lora, const StateShards& state) {
  constexpr const char* advice = "To train new adapters on top of it, export it merged and start from that folder";
  const LoraSettings& own = adapter.settings;
  if (own.rank != lora.rank || std::abs(own.scale() / lora.scale() - 1) > 1e-9) {
    refuse("{}: its adapter has rank {} and scale {}, but lora.rank and lora.alpha give {} and {}. {}", adapter.source,
           own.rank, own.scale(), lora.rank, lora.scale(), advice);
  }
  for (const std::string& module : own.targets) {
    if (!state_has(state, lora_a_name(module)))
      refuse("{}: it adapts {}, which lora.targets leaves out. {}", adapter.source, module, advice);
  }
  for (size_t tensor = 0; tensor < state.tensors().size(); ++tensor) {
    const std::string& name = state.tensors()[tensor].name;
    if (state.in_base(tensor) && adapter.tensors.contains(name))
      refuse("{}: it trained {} whole, which lora.also_train leaves out. {}", adapter.source, name, advice);
  }
}

void add_adapter(const Adapter& adapter, const LoraSettings& lora, Family family, const StateShards& state,
                 StoredWeights& weights) {
  const auto embedding = std::ranges::find_if(weights, is_embedding, &StoredWeights::value_type::first);
  const bool untied = state_has(state, head_tensor);
  if (untied && embedding != weights.end() && unties_embeddings(adapter))
    weights.emplace(head_tensor, embedding->second);
  apply_adapter(adapter, weights);
  if (!untied) weights.erase(head_tensor);
  if (lora.rank > 0) return require_continuable(adapter, lora, state);
  merge_adapters(weights, adapter.settings.scale(), family);
}

void extend_tables(const ModelSettings& model, const StateShards& state, StoredWeights& weights) {
  const auto extends = [&](const char* key) { return std::ranges::count(model.extend, key) > 0; };
  for (size_t tensor = 0; tensor < state.tensors().size(); ++tensor) {
    const auto& [name, shape] = state.tensors()[tensor];
    const auto found = weights.find(name);
    if (found == weights.end()) continue;
    StoredWeight& table = found->second;
    if (table.shape.size() != 2 || shape.size() != 2 || table.shape[0] == 0 || table.shape[1] != shape[1] ||
        table.shape[0] == shape[0])
      continue;
    if (name == "transformer.wpe.weight" && extends("model.context_length")) {
      table = with_positions(table, shape[0]);
    } else if ((is_embedding(name) || name == head_tensor) && extends("model.vocab_size") &&
               shape[0] > table.shape[0]) {
      table = with_more_tokens(table, shape[0]);
    } else {
      continue;
    }
    if (state.in_base(tensor))
      warn(fmt::format("{} has new rows, but is frozen; name it in lora.also_train to train them", name));
  }
}

void forget_fresh_weights(const std::vector<std::string>& patterns, const Graph& graph, StoredWeights& weights) {
  std::map<std::string, Shape> buffers;
  for (const Parameter& parameter : graph.parameters) {
    if (const Piece& piece = parameter.pieces.front(); piece.is_buffer) buffers[piece.name] = piece.shape;
  }
  std::erase_if(weights, [&](const auto& own) {
    const auto buffer = buffers.find(own.first);
    return matches_any(patterns, own.first) && (buffer == buffers.end() || buffer->second != own.second.shape);
  });
}

void require_complete(const fs::path& source, const StoredWeights& weights, const StateShards& state,
                      const std::vector<std::string>& fresh) {
  const bool folder = fs::is_directory(source);
  const char* description = folder && !is_bare_weights(source) ? config_file : "the deck";
  for (const auto& [name, shape] : state.tensors()) {
    const auto found = weights.find(name);
    if (found == weights.end()) {
      if (adapted_module(name) || matches_any(fresh, name) || name.ends_with("num_batches_tracked")) continue;
      refuse("{}: lacks tensor {}, which {} implies", (folder ? list_of_weights(source) : source).string(), name,
             description);
    }
    if (const StoredWeight& weight = found->second; weight.shape != shape) {
      refuse(
          "{}: tensor {} has shape {}, and {} implies {}. Check the deck's sizes and data; or to start it fresh, name "
          "it in model.reinitialize",
          weight.file, weight.name, describe(weight.shape), description, describe(shape));
    }
  }
  for (const auto& [name, weight] : weights) {
    if (!state_has(state, name))
      refuse("{}: tensor {} is not part of the model that {} describes", weight.file, weight.name, description);
  }
}

}  // namespace

void load_pretrained_weights(const ModelSettings& model, const LoraSettings& lora, const Graph& graph, Family family,
                             StateShards& state, const Job& job) {
  heartbeat("loading model.init_from");
  Pretrained source;
  std::optional<Adapter> adapter;
  bool folder = false, same_tensors = false;
  job.agree([&] {
    source = locate_pretrained(model);
    adapter = pretrained_adapter(source);
    folder = fs::is_directory(source.base);
    same_tensors = !folder && !adapter && model.extend.empty() && model.reinitialize.empty();
  });
  if (same_tensors) {  // The ranks can then share the reading.
    StateSubset stored(state, [&](size_t tensor) { return !adapted_module(state.tensors()[tensor].name); });
    load_checkpoint(source.base, Restore::weights, stored, job);
    return;
  }
  job.agree([&] {
    StoredWeights weights = folder ? folder_weights(source.base, state.tensors(), model.reinitialize, job.rank())
                                   : checkpoint_weights(source.base);
    if (adapter) add_adapter(*adapter, lora, family, state, weights);
    forget_fresh_weights(model.reinitialize, graph, weights);
    extend_tables(model, state, weights);
    require_complete(source.base, weights, state, model.reinitialize);
    load_stored_weights(weights, state, job.rank());
  });
  if (adapter) note(fmt::format("adapter {}, {}", adapter->source, lora.rank > 0 ? "to be trained further" : "merged"));
}

}  // namespace tessera
