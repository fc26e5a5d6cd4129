#include "safetensors.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>

#include "model_files.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/json.hpp"
#include "tessera/storage/float16.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int64_t length_bytes = 8;
// About 100 bytes describe a tensor, so this is room for some 150,000.
constexpr int64_t largest_header = 16 * MiB;

// Of one real number, or 0 for a type that is not read.
int64_t element_bytes(const std::string& dtype) {
  if (dtype == "F64" || dtype == "I64") return 8;
  if (dtype == "F32" || dtype == "C64") return 4;
  return dtype == "F16" || dtype == "BF16" ? 2 : 0;
}

float from_bf16(uint16_t bits) { return static_cast<float>(same_bits<BFloat16>(bits)); }

std::string read_header(const File& file) {
  uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (same_bits<uint64_t>(std::array{'v', 'e', 'r', 's', 'i', 'o', 'n', ' '}) == length) {
    refuse("{}: is a Git LFS pointer, not the weights; run `git lfs pull` in its folder", file.path().string());
  }
  if (length > static_cast<uint64_t>(file.size() - length_bytes)) {
    refuse("{}: is cut short or not a safetensors file: it has {} bytes and claims a header of {}",
           file.path().string(), file.size(), length);
  }
  if (length > static_cast<uint64_t>(largest_header)) {
    refuse("{}: has a header of {} bytes, and the limit is {}", file.path().string(), length,
           format_bytes(largest_header));
  }
  std::string text(length, '\0');
  file.read(length_bytes, std::as_writable_bytes(std::span(text)));
  return text;
}

std::vector<int64_t> read_counts(const json& entry, const char* key, const std::string& where) {
  const json list = entry.value(key, json());
  const auto is_count = [](const json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() >> 60 == 0;
  };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_count)) {
    refuse("{} has {} {}; it must be a list of sizes", where, key, show(list));
  }
  return list.get<std::vector<int64_t>>();
}

SafetensorsEntry read_entry(const json& value, int64_t data_start, const std::string& where) {
  if (!value.is_object() || !value.value("dtype", json()).is_string())
    refuse("{} has no dtype: {}", where, show(value));
  const std::vector<int64_t> offsets = read_counts(value, "data_offsets", where);
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    refuse("{} has data_offsets {}; they must be a start and an end", where, describe(offsets));
  }
  SafetensorsEntry entry{value.at("dtype").get<std::string>(),
                         read_counts(value, "shape", where),
                         {data_start + offsets[0], data_start + offsets[1]}};
  if (entry.dtype == "C64") entry.shape.push_back(2);
  // In floating point, which cannot overflow and is exact for any file that exists.
  auto needed = static_cast<double>(element_bytes(entry.dtype));
  for (const int64_t size : entry.shape) needed *= static_cast<double>(size);
  if (element_bytes(entry.dtype) != 0 && needed != static_cast<double>(entry.bytes.size())) {
    refuse("{} has {} bytes, which does not fit shape {} in {}", where, entry.bytes.size(), describe(entry.shape),
           entry.dtype);
  }
  return entry;
}

// Shard name to the tensors that it should hold.
std::map<std::string, std::set<std::string>> read_shard_index(const fs::path& file) {
  const json map = parse_json_object(read_file(file, largest_header), file).value("weight_map", json());
  if (!map.is_object()) refuse("{}: has no weight_map object", file.string());
  std::map<std::string, std::set<std::string>> shards;
  for (const auto& [name, shard] : map.items()) {
    if (!shard.is_string() || shard.get<std::string>().find('/') != std::string::npos) {
      refuse("{}: puts tensor {} in {}, which is not a file name in this folder", file.string(), name, show(shard));
    }
    shards[shard.get<std::string>()].insert(name);
  }
  return shards;
}

// Empty unless config.json names the weights.
fs::path weights_named_in_config(const fs::path& folder) {
  if (is_bare_weights(folder)) return {};
  const fs::path file = folder / config_file;
  const json named = parse_json_object(read_file(file, largest_config), file).value("transformers_weights", json());
  if (named.is_null()) return {};
  const std::string name = named.is_string() ? named.get<std::string>() : "";
  const fs::path path = fs::path(name).lexically_normal();
  if (!(name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json")) || path.is_absolute() ||
      *path.begin() == "..") {
    refuse("{}: transformers_weights is {}; it must name a .safetensors or .safetensors.index.json file in this folder",
           file.string(), show(named));
  }
  return folder / path;
}

fs::path weights_in(const fs::path& folder) {
  if (fs::path named = weights_named_in_config(folder); !named.empty()) return named;
  for (const char* name : {single_weights_file, weights_index_file}) {
    if (fs::exists(folder / name)) return folder / name;
  }
  const bool pickled = fs::exists(folder / "pytorch_model.bin") || fs::exists(folder / "pytorch_model.bin.index.json");
  refuse("{}: has neither {} nor {}{}", folder.string(), single_weights_file, weights_index_file,
         pickled ? ". Tessera does not read pytorch_model.bin: load the model in transformers and call save_pretrained"
                 : "");
}

}  // namespace

SafetensorsFile::SafetensorsFile(const fs::path& path) : file_(path, File::Mode::read) {
  const std::string text = read_header(file_);
  const int64_t data_start = length_bytes + std::ssize(text);
  const json header = parse_json_object(text, path.string() + ": the header");
  for (const auto& [name, value] : header.items()) {
    if (name != "__metadata__") {
      entries_[name] = read_entry(value, data_start, fmt::format("{}: tensor {}", path.string(), name));
      continue;
    }
    for (const auto& [key, note] : value.items()) {
      if (note.is_string()) metadata_[key] = note.get<std::string>();
    }
  }
  require_no_gaps(data_start);
}

void SafetensorsFile::require_no_gaps(int64_t data_start) const {
  std::multimap<std::pair<int64_t, int64_t>, std::string> in_order;
  for (const auto& [name, entry] : entries_) in_order.emplace(std::pair(entry.bytes.begin, entry.bytes.end), name);
  const int64_t size = file_.size();
  int64_t end = data_start;
  for (const auto& [bytes, name] : in_order) {
    if (bytes.first != end) refuse("{}: tensor {} overlaps another or follows a gap", path().string(), name);
    end = bytes.second;
    if (end > size) {
      refuse("{}: is cut short: it has {} bytes, and tensor {} ends at {}; fetch it again", path().string(), size, name,
             end);
    }
  }
  if (end != size) refuse("{}: has {} bytes after its last tensor", path().string(), size - end);
}

void SafetensorsFile::read(const std::string& name, int64_t first, std::span<float> values) const {
  const SafetensorsEntry& entry = entries_.at(name);
  const int64_t size = element_bytes(entry.dtype);
  if (size == 0)
    refuse("{}: tensor {} is {}; Tessera reads F32, F16, BF16, F64, I64 and C64", path().string(), name, entry.dtype);
  if (size == 4) {
    file_.read(entry.bytes.begin + first * size, std::as_writable_bytes(values));
    return;
  }
  const auto convert = [&]<class Stored>(Stored, auto to_float) {
    std::vector<Stored> stored(values.size());
    file_.read(entry.bytes.begin + first * size, std::as_writable_bytes(std::span(stored)));
    std::ranges::transform(stored, values.begin(), to_float);
  };
  if (size == 2) return convert(uint16_t{}, entry.dtype == "F16" ? from_fp16 : from_bf16);
  if (entry.dtype == "I64") return convert(int64_t{}, [](int64_t value) { return static_cast<float>(value); });
  constexpr double largest = std::numeric_limits<float>::max();
  convert(double{}, [](double value) { return std::abs(value) > largest ? INFINITY : static_cast<float>(value); });
}

std::vector<std::unique_ptr<SafetensorsFile>> open_safetensors_folder(const fs::path& folder) {
  std::vector<std::unique_ptr<SafetensorsFile>> files;
  const fs::path weights = weights_in(folder);
  if (weights.extension() != ".json") {
    files.push_back(std::make_unique<SafetensorsFile>(weights));
    return files;
  }
  for (auto& [shard, expected] : read_shard_index(weights)) {
    const SafetensorsFile& file = *files.emplace_back(std::make_unique<SafetensorsFile>(folder / shard));
    for (const auto& [name, entry] : file.entries()) {
      if (expected.erase(name) == 0)
        refuse("{}: holds tensor {}, which the index does not put there", file.path().string(), name);
    }
    if (!expected.empty())
      refuse("{}: lacks tensor {}, which the index puts there", file.path().string(), *expected.begin());
  }
  return files;
}

std::string safetensors_header(const std::map<std::string, SafetensorsEntry>& entries,
                               const SafetensorsMetadata& metadata) {
  json header{{"__metadata__", metadata}};
  for (const auto& [name, entry] : entries)
    header[name] = {
        {"dtype", entry.dtype}, {"shape", entry.shape}, {"data_offsets", {entry.bytes.begin, entry.bytes.end}}};
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), length_bytes), ' ');  // Readers that map the file need the values aligned.
  const auto length = same_bits<std::array<char, length_bytes>>(std::ssize(text));
  return std::string(length.begin(), length.end()) + text;
}

}  // namespace tessera
