#include "safetensors_weights.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "model_files.hpp"
#include "safetensors.hpp"
#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/core/progress.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// Buffers that older versions of transformers saved.
bool is_buffer(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name.ends_with("rotary_emb.inv_freq");
}

constexpr const char* head_tensor = "lm_head.weight";

bool is_embedding(const std::string& name) {
  return name == "transformer.wte.weight" || name == "wte.weight" || name == "model.embed_tokens.weight" ||
         name == "embed_tokens.weight";
}

struct Origin {
  const SafetensorsFile* file = nullptr;
  std::string name;

  const Shape& shape() const { return file->entries().at(name).shape; }
};

bool hold_the_same(const Origin& one, const Origin& other) {
  if (one.shape() != other.shape()) return false;
  std::vector<float> first, second;
  for (const Range block : blocks_of({one.name, one.shape()}, MiB)) {
    heartbeat("loading model.init_from");
    first.resize(block.size());
    second.resize(block.size());
    one.file->read(one.name, block.begin, first);
    other.file->read(other.name, block.begin, second);
    if (first != second) return false;
  }
  return true;
}

// Writers keep either name of a tied table, or both.
void match_tied_head(const Origin& head, Origin& embedding, int rank) {
  if (embedding.file == nullptr) {
    embedding = head;
  } else if (rank == 0 && !hold_the_same(head, embedding)) {
    refuse("{}: {} differs from {}, but the model ties the two; set tie_word_embeddings to false in {}",
           head.file->path().string(), head.name, embedding.name, config_file);
  }
}

// Where each of `tensors` is stored.
std::vector<Origin> match_tensors(const fs::path& folder, const std::vector<std::unique_ptr<SafetensorsFile>>& files,
                                  const std::vector<StoredTensor>& tensors, int rank) {
  const char* description = is_bare_weights(folder) ? "the deck" : config_file;
  std::map<std::string, size_t> positions;
  for (size_t tensor = 0; tensor < tensors.size(); ++tensor) positions[tensors[tensor].name] = tensor;
  std::vector<Origin> origins(tensors.size());
  Origin tied_head;
  for (const auto& file : files) {
    for (const auto& [name, entry] : file->entries()) {
      const std::string where = fmt::format("{}: tensor {}", file->path().string(), name);
      auto found = positions.find(name);
      // A model that was saved without its head, as the original GPT-2 was, lacks the prefix.
      for (const char* prefix : {"transformer.", "model."}) {
        if (found == positions.end()) found = positions.find(prefix + name);
      }
      if (found != positions.end()) {
        Origin& origin = origins[found->second];
        if (origin.file != nullptr) refuse("{} is stored a second time as {}", where, origin.name);
        origin = {file.get(), name};
      } else if (name == head_tensor) {
        tied_head = {file.get(), name};
      } else if (!is_buffer(name)) {
        refuse("{} is not part of the model that {} describes", where, description);
      }
    }
  }
  for (size_t index = 0; index < tensors.size(); ++index) {
    const StoredTensor& tensor = tensors[index];
    Origin& origin = origins[index];
    if (tied_head.file != nullptr && is_embedding(tensor.name)) match_tied_head(tied_head, origin, rank);
    if (origin.file == nullptr) {
      const fs::path place = files.size() == 1 ? files.front()->path() : folder / weights_index_file;
      refuse("{}: lacks tensor {}, which {} implies", place.string(), tensor.name, description);
    }
    if (origin.shape() != tensor.shape) {
      refuse("{}: tensor {} has shape {}, and {} implies {}", origin.file->path().string(), origin.name,
             describe(origin.shape()), description, describe(tensor.shape));
    }
  }
  return origins;
}

// One read takes in the gaps between the runs too, which is faster than a read for each.
std::span<const float> read_runs(const Origin& origin, std::span<const Range> runs, std::span<float> staging) {
  const int64_t first = runs.front().begin;
  const auto values = staging.first(runs.back().end - first);
  origin.file->read(origin.name, first, values);
  const auto bad = std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
  if (bad != values.end()) {
    refuse("{}: element {} of tensor {} is {}; weights must be finite", origin.file->path().string(),
           first + (bad - values.begin()), origin.name, *bad);
  }
  int64_t packed = 0;
  for (const Range& run : runs) {
    std::memmove(&values[packed], &values[run.begin - first], run.size() * sizeof(float));
    packed += run.size();
  }
  return values.first(packed);
}

}  // namespace

bool stores_a_head_of_its_own(const fs::path& folder) {
  try {
    const auto files = open_safetensors_folder(folder);
    Origin head, embedding;
    for (const auto& file : files) {
      for (const auto& [name, entry] : file->entries()) {
        if (name == head_tensor) head = {file.get(), name};
        if (is_embedding(name)) embedding = {file.get(), name};
      }
    }
    return head.file != nullptr && embedding.file != nullptr && !hold_the_same(head, embedding);
  } catch (const Error&) {
    return false;
  }
}

void load_safetensors_weights(const fs::path& folder, StateShards& state, int rank) {
  const auto files = open_safetensors_folder(folder);
  const std::vector<Origin> origins = match_tensors(folder, files, state.tensors(), rank);
  std::vector<float> staging(checkpoint_staging_bytes / 2 / sizeof(float));
  for (size_t tensor = 0; tensor < origins.size(); ++tensor) {
    for (const Range block : blocks_of(state.tensors()[tensor], std::ssize(staging))) {
      const std::vector<Range> runs = state.held(tensor, block, rank);
      if (!runs.empty()) state.write(tensor, weights_slot, block, read_runs(origins[tensor], runs, staging));
    }
  }
}

}  // namespace tessera
