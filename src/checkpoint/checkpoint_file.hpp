#pragma once

#include <functional>

#include "block_exchange.hpp"
#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/checkpoint/checkpoint_index.hpp"

// What saving, loading and the checkpoints' folder share.
namespace tessera {

// Collective. On return the file is complete and on the disk, but not yet verified.
void write_checkpoint_file(const std::filesystem::path& file, const CheckpointHeader& header, const StateShards& state,
                           const Job& job, int64_t block_bytes = checkpoint_staging_bytes / 2);

// For a file that rank 0 has seen: another node's view of a network file system can lag behind.
void await(const std::filesystem::path& file);

std::vector<StoredTensor> tensors_with(const std::string& slot, const StateShards& state);

// Finds the array that a block of the state belongs to.
class ArrayFinder {
 public:
  ArrayFinder(const CheckpointIndex& index, const StateShards& state) : state_(state) {
    for (size_t position = 0; position < index.arrays.size(); ++position) {
      positions_[index.arrays[position].path] = position;
    }
  }
  size_t operator()(const StateBlock& block) const {
    return positions_.at(group_of(block.slot) + state_.tensors()[block.tensor].name);
  }

 private:
  const StateShards& state_;
  std::map<std::string, size_t> positions_;
};

}  // namespace tessera
