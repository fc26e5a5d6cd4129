#pragma once

#include <functional>
#include <span>
#include <vector>

#include "tessera/checkpoint/state_shards.hpp"
#include "tessera/comm/job.hpp"

// Moves state between the ranks' shards and fixed blocks of the whole tensors, through two blocks of staging.
// Each block is handled by exactly one rank. Both directions are collective, and agree on any error.
namespace tessera {

struct StateBlock {
  size_t tensor;
  std::string slot;
  size_t number;  // Within its tensor.
  Range elements;
};

using BlockHandler = std::function<void(const StateBlock&, std::span<float>)>;

// Gives the memory in which a block is put together.
using BlockPlacer = std::function<std::span<float>(const StateBlock&)>;

// Without `place`, each block is valid only while it is being stored.
void gather_blocks(const StateShards& state, int64_t block_elements, const Job& job, const BlockHandler& store,
                   const BlockPlacer& place = {});
// Of all the blocks that this rank would get.
int64_t gathered_elements(const StateShards& state, int64_t block_elements, const Job& job);
void scatter_blocks(StateShards& state, const std::vector<std::string>& slots, int64_t block_elements, const Job& job,
                    const BlockHandler& fetch);

}  // namespace tessera
