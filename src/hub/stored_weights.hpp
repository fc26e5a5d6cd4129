#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>

#include "tessera/checkpoint/state_shards.hpp"

// Whole tensors that are read in pieces, wherever they are stored and whatever is done to them on the way.
namespace tessera {

struct StoredWeight {
  Shape shape;
  std::function<void(int64_t first, std::span<float> values)> read;
  std::string file, name;  // For messages.
  // In safetensors' terms, where an export must not choose it. `read` then gives the parts of C64.
  std::string dtype;
  // What an export writes if there is no `read`.
  struct Bytes {
    int64_t size = 0;
    std::function<void(int64_t first, std::span<std::byte> bytes)> read;
  };
  Bytes verbatim;
};
// By the names that the model has.
using StoredWeights = std::map<std::string, StoredWeight>;

inline constexpr const char* head_tensor = "lm_head.weight";
bool is_embedding(const std::string& name);

StoredWeight::Bytes in_memory(std::string bytes);
bool hold_the_same(const StoredWeight& one, const StoredWeight& other);

// With those of its base file, if it has one.
StoredWeights checkpoint_weights(const std::filesystem::path& file);

// For model.extend. A new token starts as the mean of the others, as in transformers. New positions repeat the table.
StoredWeight with_more_tokens(const StoredWeight& table, int64_t rows);
StoredWeight with_positions(const StoredWeight& table, int64_t rows);

// Fills this rank's shards of the tensors that `weights` has. Refuses a value that is not finite.
void load_stored_weights(const StoredWeights& weights, StateShards& state, int rank);

}  // namespace tessera
