#include "safetensors_weights.hpp"

#include <numeric>
#include <set>

#include "expert_names.hpp"
#include "model_files.hpp"
#include "multimodal.hpp"
#include "network_folder.hpp"
#include "tessera/models/model.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// Buffers that older versions of transformers saved, and the counter of a batch norm whose statistics are fixed.
bool is_buffer(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name.ends_with("rotary_emb.inv_freq") ||
         name.ends_with("num_batches_tracked");
}

// By their names in the files, or those of a multimodal model's text model.
StoredWeights all_weights_in(const fs::path& folder) {
  StoredWeights weights;
  for (auto& file : open_safetensors_folder(folder)) weights.merge(weights_in_file(std::move(file)));
  if (fs::exists(folder / constants_file))
    weights.merge(weights_in_file(std::make_shared<const SafetensorsFile>(folder / constants_file)));
  if (is_bare_weights(folder)) return weights;
  const bool multimodal = is_multimodal_folder(folder);
  for (auto& [name, weight] : std::exchange(weights, {})) {
    if (is_other_tensor(name, multimodal)) continue;
    const auto [first, is_new] = weights.emplace(text_model_name(name), weight);
    if (!is_new) refuse("{}: tensor {} is stored a second time as {}", weight.file, name, first->second.name);
  }
  stack_experts(weights);
  return weights;
}

// Writers keep either name of a tied table, or both.
void match_tied_head(const StoredWeight& head, const std::string& embedding, StoredWeights& weights, int rank) {
  const auto [table, is_new] = weights.emplace(embedding, head);
  if (is_new || rank != 0 || hold_the_same(head, table->second)) return;
  refuse("{}: {} differs from {}, but the model ties the two; set tie_word_embeddings to false in {}", head.file,
         head.name, table->second.name, config_file);
}

}  // namespace

StoredWeights weights_in_file(const std::shared_ptr<const SafetensorsFile>& file) {
  StoredWeights weights;
  for (const auto& [name, entry] : file->entries()) {
    const auto read = [file, own = name](int64_t first, std::span<float> values) { file->read(own, first, values); };
    weights[name] = {entry.shape.empty() ? Shape{1} : entry.shape, read, file->path(), name};
  }
  return weights;
}

StoredWeights folder_weights(const fs::path& folder, const std::vector<StoredTensor>& tensors,
                             const std::vector<std::string>& replaced, int rank) {
  std::set<std::string> wanted;
  for (const StoredTensor& tensor : tensors) wanted.insert(tensor.name);
  const StoredWeights stored = all_weights_in(folder);
  const std::set<std::string> unused = unused_tensors_in(folder);
  StoredWeights weights;
  for (const auto& [name, weight] : stored) {
    const std::string where = fmt::format("{}: tensor {}", weight.file, weight.name);
    auto found = wanted.find(name);
    // A model that was saved without its head, as the original GPT-2 was, lacks the prefix.
    for (const char* prefix : {"transformer.", "model."}) {
      if (found == wanted.end()) found = wanted.find(prefix + name);
    }
    if (found != wanted.end()) {
      const auto [first, is_new] = weights.emplace(*found, weight);
      if (!is_new) refuse("{} is stored a second time as {}", where, first->second.name);
    } else if (name != head_tensor && !is_buffer(name) && !unused.contains(name) && !matches_any(replaced, name)) {
      refuse("{} is not part of the model that {} describes{}", where,
             is_bare_weights(folder) ? "the deck" : config_file,
             fs::exists(folder / network_file)
                 ? ". To change one of the folder's layers and keep the rest, give its section no type"
                 : "");
    }
  }
  const auto embedding = std::ranges::find_if(wanted, is_embedding);
  if (stored.contains(head_tensor) && !wanted.contains(head_tensor) && embedding != wanted.end())
    match_tied_head(stored.at(head_tensor), *embedding, weights, rank);
  return weights;
}

void write_safetensors(const StoredWeights& weights, DType dtype, const SafetensorsMetadata& metadata,
                       const std::function<void(std::span<const std::byte>)>& append) {
  const auto is_verbatim = [](const StoredWeight& weight) { return !weight.read; };
  const auto type_of = [&](const StoredWeight& weight) { return weight.dtype.empty() ? dtype : DType::f32; };
  std::vector<std::pair<std::string, int64_t>> sizes;
  for (const auto& [name, weight] : weights) {
    sizes.emplace_back(
        name, is_verbatim(weight) ? weight.verbatim.size : element_count(weight.shape) * size_of(type_of(weight)));
  }
  // Then each starts at a multiple of its elements' size.
  std::ranges::stable_sort(sizes, std::greater(), [](const auto& own) { return std::gcd(own.second, 8); });
  std::map<std::string, SafetensorsEntry> entries;
  int64_t end = 0;
  for (const auto& [name, size] : sizes) {
    const StoredWeight& weight = weights.at(name);
    const int64_t begin = std::exchange(end, end + size);
    entries[name] = {!weight.dtype.empty() ? weight.dtype
                     : is_bf16(dtype)      ? "BF16"
                                           : "F32",
                     weight.shape,
                     {begin, end}};
    if (!is_verbatim(weight) && weight.dtype == "C64") entries[name].shape.pop_back();
  }
  const auto put = [&](const auto& values) { append(std::as_bytes(std::span(values))); };
  put(safetensors_header(entries, metadata));
  std::vector<float> values;
  for (const auto& [name, size] : sizes) {
    const StoredWeight& weight = weights.at(name);
    for (int64_t first = 0; first < weight.verbatim.size; first += 4 * MiB) {
      std::vector<std::byte> bytes(std::min(4 * MiB, weight.verbatim.size - first));
      weight.verbatim.read(first, bytes);
      append(bytes);
    }
    for (const Range block : is_verbatim(weight) ? std::vector<Range>() : blocks_of({name, weight.shape}, MiB)) {
      values.resize(block.size());
      weight.read(block.begin, values);
      is_bf16(type_of(weight)) ? put(std::vector<BFloat16>(values.begin(), values.end())) : put(values);
    }
  }
}

void write_safetensors_file(const StoredWeights& weights, const fs::path& path, DType dtype,
                            const SafetensorsMetadata& metadata) {
  File file(path, File::Mode::create);
  int64_t end = 0;
  write_safetensors(weights, dtype, metadata, [&](std::span<const std::byte> bytes) {
    file.write(std::exchange(end, end + std::ssize(bytes)), bytes);
  });
  file.sync();
}

fs::path list_of_weights(const fs::path& folder) {
  const auto files = open_safetensors_folder(folder);
  return files.size() == 1 ? files.front()->path() : folder / weights_index_file;
}

bool stores_a_head_of_its_own(const fs::path& folder) {
  try {
    const StoredWeights weights = all_weights_in(folder);
    const auto embedding = std::ranges::find_if(weights, is_embedding, &StoredWeights::value_type::first);
    return weights.contains(head_tensor) && embedding != weights.end() &&
           !hold_the_same(weights.at(head_tensor), embedding->second);
  } catch (const Error&) {
    return false;
  }
}

}  // namespace tessera
