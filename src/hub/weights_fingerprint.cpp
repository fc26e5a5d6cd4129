#include "tessera/hub/weights_fingerprint.hpp"

#include <xxhash.h>

#include "adapter.hpp"
#include "safetensors.hpp"
#include "tessera/checkpoint/checkpoint_index.hpp"
#include "tessera/core/error.hpp"
#include "tessera/storage/spread_windows.hpp"

namespace tessera {
namespace {

// Sums, so that the order of the tensors does not count.
uint64_t hash_safetensors(const SafetensorsFile& file) {
  constexpr int64_t windows = 8, window = 256;
  uint64_t sum = 0;
  for (const auto& [name, entry] : file.entries()) {
    if (entry.dtype != "F32" && entry.dtype != "F16" && entry.dtype != "BF16" && entry.dtype != "C64") continue;
    uint64_t hash = XXH64(name.data(), name.size(), 0);
    for (const Range range : spread_windows({0, element_count(entry.shape)}, windows, window)) {
      std::vector<float> values(range.size());
      file.read(name, range.begin, values);
      hash = XXH64(values.data(), values.size() * sizeof(float), hash);
    }
    sum += hash;
  }
  return sum;
}

}  // namespace

std::string weights_fingerprint(const ModelSettings& model) {
  try {
    const auto [base, adapter] = locate_pretrained(model);
    uint64_t sum = adapter.empty() ? 0 : hash_safetensors(SafetensorsFile(adapter / adapter_weights_file));
    if (std::error_code ignored; is_directory(base, ignored)) {
      for (const auto& file : open_safetensors_folder(base)) sum += hash_safetensors(*file);
    } else {
      sum += hash_of_weights(read_checkpoint_index(base));
    }
    return fmt::format("{:016x}", sum);
  } catch (const Error&) {
    return {};
  }
}

}  // namespace tessera
