#pragma once

#include "safetensors.hpp"
#include "stored_weights.hpp"

namespace tessera {

// By their names in the file.
StoredWeights weights_in_file(const std::shared_ptr<const SafetensorsFile>& file);

// Those of `tensors` that the folder has, in whatever shape. Refuses any other, unless it matches one of the patterns
// in `replaced`, and on rank 0 a head that differs from the embedding to which the model ties it.
StoredWeights folder_weights(const std::filesystem::path& folder, const std::vector<StoredTensor>& tensors,
                             const std::vector<std::string>& replaced, int rank);
// Gives `append` the bytes of a file with these weights, one piece after another.
void write_safetensors(const StoredWeights& weights, DType dtype, const SafetensorsMetadata& metadata,
                       const std::function<void(std::span<const std::byte>)>& append);
void write_safetensors_file(const StoredWeights& weights, const std::filesystem::path& path, DType dtype,
                            const SafetensorsMetadata& metadata);
// For messages: the file that lists the folder's tensors.
std::filesystem::path list_of_weights(const std::filesystem::path& folder);

// Whether the folder holds a head and an embedding that differ. False if its weights cannot be read.
bool stores_a_head_of_its_own(const std::filesystem::path& folder);

}  // namespace tessera
