#pragma once

#include <filesystem>

#include "tessera/checkpoint/state_shards.hpp"

namespace tessera {

// Whether lm_head.weight and the embedding are both there, and differ. False if the weights cannot be read.
bool stores_a_head_of_its_own(const std::filesystem::path& folder);

// Fills this rank's weights from a model folder. Refuses a tensor that is missing, unknown, misshapen or not finite.
void load_safetensors_weights(const std::filesystem::path& folder, StateShards& state, int rank);

}  // namespace tessera
