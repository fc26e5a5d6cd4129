#pragma once

#include <set>

#include "stored_weights.hpp"
#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/deck/settings.hpp"

// What a network's folder holds beside model.safetensors, which is exactly a PyTorch state_dict.
namespace tessera {

// The layers, as part of a deck.
inline constexpr const char* network_file = "network.ini";
// The layers' tensors that a state_dict lacks.
inline constexpr const char* constants_file = "constants.safetensors";
// The state_dict's tensors that no layer has. Its metadata maps "alias:NAME" to the tensor of which that is a second
// name. Checkpoints keep the file for the export.
inline constexpr const char* unused_file = "unused.safetensors";

// Those and their aliases.
std::set<std::string> unused_tensors_in(const std::filesystem::path& folder);

// Turns a checkpoint's weights into the state_dict, and returns the other files.
ModelFiles export_network(const Architecture& model, const CheckpointHeader& header,
                          const std::filesystem::path& checkpoint, StoredWeights& weights);

}  // namespace tessera
