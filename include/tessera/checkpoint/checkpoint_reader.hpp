#pragma once

#include <functional>

#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/checkpoint/checkpoint_index.hpp"
#include "tessera/storage/files.hpp"

namespace tessera {

// Reads a checkpoint on one rank. No byte is handed out before its checksum has held.
class CheckpointReader {
 public:
  explicit CheckpointReader(const std::filesystem::path& file);
  CheckpointReader(const std::filesystem::path& file, CheckpointIndex index);

  const CheckpointIndex& index() const { return index_; }
  CheckpointHeader header() const;

  // `bytes` has the size of that block.
  void read_block(const StoredArray& array, size_t number, std::span<std::byte> bytes) const;
  // Hands over a whole tensor in order, a block at a time.
  void stream(const std::string& path, const std::function<void(std::span<const float>)>& take) const;
  // Checks every `parts`-th block of the file, from block `part` on.
  void verify(int part = 0, int parts = 1) const;

 private:
  const StoredArray& find(const std::string& path) const;
  std::string text(const std::string& path) const;

  File file_;
  CheckpointIndex index_;
};

// Path to contents of the texts in which a file holds this header: the inverse of CheckpointReader::header.
std::map<std::string, std::string> header_texts(const CheckpointHeader& header);

}  // namespace tessera
