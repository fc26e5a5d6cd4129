#include "tessera/hub/weights_fingerprint.hpp"

#include <xxhash.h>

#include "safetensors.hpp"
#include "tessera/checkpoint/checkpoint_index.hpp"
#include "tessera/core/error.hpp"
#include "tessera/storage/spread_windows.hpp"

namespace tessera {
namespace {

// Sums, so that the order of the tensors does not count.
uint64_t hash_safetensors(const std::filesystem::path& folder) {
  constexpr int64_t windows = 8, window = 256;
  uint64_t sum = 0;
  for (const auto& file : open_safetensors_folder(folder)) {
    for (const auto& [name, entry] : file->entries()) {
      if (entry.dtype != "F32" && entry.dtype != "F16" && entry.dtype != "BF16") continue;
      uint64_t hash = XXH64(name.data(), name.size(), 0);
      for (const Range range : spread_windows({0, element_count(entry.shape)}, windows, window)) {
        std::vector<float> values(range.size());
        file->read(name, range.begin, values);
        hash = XXH64(values.data(), values.size() * sizeof(float), hash);
      }
      sum += hash;
    }
  }
  return sum;
}

uint64_t hash_parameter_checksums(const std::filesystem::path& checkpoint) {
  uint64_t hash = 0;
  for (const StoredArray& array : read_checkpoint_index(checkpoint).arrays) {
    if (!array.path.starts_with(group_of(weights_slot))) continue;
    hash = XXH64(array.checksums.data(), array.checksums.size() * sizeof(uint64_t), hash);
  }
  return hash;
}

}  // namespace

std::string weights_fingerprint(const std::filesystem::path& source) {
  std::error_code ignored;
  try {
    return fmt::format("{:016x}",
                       is_directory(source, ignored) ? hash_safetensors(source) : hash_parameter_checksums(source));
  } catch (const Error&) {
    return {};
  }
}

}  // namespace tessera
