#pragma once

#include <optional>

#include "stored_weights.hpp"
#include "tessera/hub/pretrained.hpp"

// LoRA adapters, as PEFT's folders and Tessera's checkpoints hold them.
namespace tessera {

inline constexpr const char* adapter_weights_file = "adapter_model.safetensors";
inline constexpr const char* peft_prefix = "base_model.model.";

struct Adapter {
  std::string source;     // For messages.
  LoraSettings settings;  // Its targets and the tensors that it trained whole are named in full.
  StoredWeights tensors;  // Each A and B, and the tensors that it trained whole, by the names that the model has.
};

bool has_adapter(const std::filesystem::path& folder);
// What adapter_config.json gives as its base model.
std::string base_named_by_adapter(const std::filesystem::path& folder);
// Refuses by name each setting and tensor that is not plain LoRA.
Adapter read_adapter(const std::filesystem::path& folder);
// Empty unless the run has adapters.
std::optional<Adapter> adapter_in_checkpoint(const std::filesystem::path& file);

// That of a PEFT folder, or of a base that is a LoRA run's checkpoint.
std::optional<Adapter> pretrained_adapter(const Pretrained& source);

// Whether it changes the embedding and the head in different ways, so that they cannot stay tied.
bool unties_embeddings(const Adapter& adapter);

// Puts in the tensors that it trained whole, and those of its adapters.
void apply_adapter(const Adapter& adapter, StoredWeights& weights);
// Adds scale * B A to each weight that has them, in fp32, and removes them.
void merge_adapters(StoredWeights& weights, double scale, Family family);

// The contents of a PEFT folder. Refuses what PEFT could not apply to the run's base.
struct PeftFiles {
  std::string config;
  StoredWeights tensors;  // By their names in the file.
};
PeftFiles peft_files(const Adapter& adapter, const StoredWeights& all, const Architecture& model,
                     const std::string& base_name, bool multimodal);

}  // namespace tessera
