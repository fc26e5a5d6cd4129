#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "tessera/checkpoint/state_shards.hpp"

// A checkpoint's structure, which is all that goes through HDF5: its arrays are read and written at their offsets.
// docs/reference/checkpoint-format.md defines the format.
namespace tessera {

// Version 2 adds the base file. A checkpoint without one is written as version 1.
inline constexpr int64_t checkpoint_format_version = 2;

// One contiguous dataset: a tensor of fp32 numbers, or a text of bytes.
struct StoredArray {
  std::string path;
  Shape shape;
  int64_t offset = 0;
  int64_t checksums_offset = 0;
  std::vector<uint64_t> checksums;  // One for each block.

  int64_t bytes() const;
};

struct CheckpointIndex {
  int64_t format_version = 1;
  int64_t step = 0;
  int64_t decay_end = 0;
  int64_t moments_start = 0;
  int64_t block_bytes = 0;
  std::vector<StoredArray> arrays;

  // Which of the array's bytes that block holds.
  Range block(const StoredArray& array, size_t number) const;
  // The arrays whose paths start with `group`, each named by the rest.
  std::vector<StoredTensor> members(const std::string& group) const;
  std::vector<std::string> slots() const;
};

// Such as "/parameters/".
std::string group_of(const std::string& slot);

uint64_t checksum(std::span<const std::byte> bytes);

// Of the checksums of its weights.
uint64_t hash_of_weights(const CheckpointIndex& index);

// Creates the file with room for every array and its checksums, and fills in where they go. No page of `page_bytes`
// holds parts of two blocks of tensors, or of one and anything else.
void lay_out_checkpoint(const std::filesystem::path& file, CheckpointIndex& index, int64_t page_bytes);

// The arrays come sorted by path. Refuses a damaged structure, another kind of file and a newer format.
CheckpointIndex read_checkpoint_index(const std::filesystem::path& file);

// Whether this is an HDF5 file with a checkpoint's root attributes, as opposed to a data file.
bool is_checkpoint(const std::filesystem::path& file);
// A file from a later Tessera is neither sound nor damaged. This refuses such a file, and no other.
void refuse_newer_checkpoint(const std::filesystem::path& file);

// For broadcasts.
std::string pack(const CheckpointIndex& index);
CheckpointIndex unpack_checkpoint_index(const std::string& text);

}  // namespace tessera
