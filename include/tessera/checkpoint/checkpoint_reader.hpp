#pragma once

#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/checkpoint/checkpoint_index.hpp"
#include "tessera/storage/files.hpp"

namespace tessera {

inline constexpr const char* lost_base_advice =
    "Copy it there from the run, or from a new run of the same deck with train.steps=0, which writes the same file";

// Reads a checkpoint on one rank. No byte is handed out before its checksum has held.
class CheckpointReader {
 public:
  explicit CheckpointReader(const std::filesystem::path& file);
  CheckpointReader(const std::filesystem::path& file, CheckpointIndex index);

  const CheckpointIndex& index() const { return index_; }
  CheckpointHeader header() const;
  // Where the frozen tensors of a LoRA run are. Refuses if that file is missing.
  std::optional<std::filesystem::path> base_file() const;

  // `bytes` has the size of that block.
  void read_block(const StoredArray& array, size_t number, std::span<std::byte> bytes) const;
  // A tensor's elements `first` onwards. The last block is kept, so reading in order reads each once.
  void read(const std::string& path, int64_t first, std::span<float> values) const;
  // Checks every `parts`-th block of the file, from block `part` on.
  void verify(int part = 0, int parts = 1) const;

 private:
  bool has(const std::string& path) const;
  const StoredArray& find(const std::string& path) const;
  std::string text(const std::string& path) const;

  File file_;
  CheckpointIndex index_;
  mutable std::pair<const StoredArray*, int64_t> kept_block_{};
  mutable std::vector<float> kept_values_;
};

// Path to contents of the texts in which a file holds this header: the inverse of CheckpointReader::header.
std::map<std::string, std::string> header_texts(const CheckpointHeader& header);

}  // namespace tessera
