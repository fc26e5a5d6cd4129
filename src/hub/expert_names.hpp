#pragma once

#include <filesystem>

#include "stored_weights.hpp"
#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/families/architecture.hpp"

// A block's experts are two stacked tensors, as in transformers' modules. Most folders have a tensor for each matrix.
namespace tessera {

// Among a run's model files, if its folder had them stacked.
inline constexpr const char* stacked_experts_mark = "tessera_stacked_experts";
void record_stacked_experts(const std::filesystem::path& folder, ModelFiles& files);

// Refuses a block whose matrices have a gap, or differ in shape.
void stack_experts(StoredWeights& weights);
// Gives them the names that the model's type has on disk.
void unstack_experts(const Architecture& model, StoredWeights& weights);

}  // namespace tessera
