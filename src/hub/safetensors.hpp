#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tessera/checkpoint/state_shards.hpp"
#include "tessera/core/dtype.hpp"
#include "tessera/storage/files.hpp"

namespace tessera {

using SafetensorsMetadata = std::map<std::string, std::string>;

struct SafetensorsEntry {
  std::string dtype;
  Shape shape;  // Complex numbers are read as pairs, along one more dimension.
  Range bytes;  // Within the file.
};

// Opening checks the header, and that its tensors fill the rest of the file exactly.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return file_.path(); }
  const std::map<std::string, SafetensorsEntry>& entries() const { return entries_; }
  const SafetensorsMetadata& metadata() const { return metadata_; }

  // Elements `first` onwards. Refuses a type that it cannot read.
  void read(const std::string& name, int64_t first, std::span<float> values) const;
  void read_bytes(int64_t offset, std::span<std::byte> bytes) const { file_.read(offset, bytes); }

 private:
  void require_no_gaps(int64_t data_start) const;

  File file_;
  std::map<std::string, SafetensorsEntry> entries_;
  SafetensorsMetadata metadata_;
};

inline constexpr const char* single_weights_file = "model.safetensors";
inline constexpr const char* weights_index_file = "model.safetensors.index.json";

// The weights that transformers would take: those that config.json names, or the folder's one file, or else the shards
// that its index names. Shards must hold just what the index says.
std::vector<std::unique_ptr<SafetensorsFile>> open_safetensors_folder(const std::filesystem::path& folder);

// The start of a file. Here the entries' bytes count from its end, and shapes are as the file has them.
std::string safetensors_header(const std::map<std::string, SafetensorsEntry>& entries,
                               const SafetensorsMetadata& metadata);

}  // namespace tessera
