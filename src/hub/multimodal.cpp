#include "multimodal.hpp"

#include <nlohmann/json.hpp>

#include "model_files.hpp"
#include "safetensors_weights.hpp"
#include "tessera/core/log.hpp"
#include "tessera/families/huggingface_config.hpp"
#include "tessera/hub/pretrained.hpp"
#include "tessera/hub/weights_fingerprint.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr std::string_view text_prefix = "model.", module_prefix = "model.language_model.";

std::string replace_prefix(const std::string& name, std::string_view from, std::string_view to) {
  return name.starts_with(from) ? std::string(to) + name.substr(from.size()) : name;
}

std::string text_in(const json& record, const char* key) {
  const json& value = json_member(record, key);
  return value.is_string() ? value.get<std::string>() : "";
}

// Empty if the run has no other tensors.
fs::path others_file(const ModelFiles& files) {
  return fs::path(text_in(peek_json(files, multimodal_record), "others")).filename();
}

// A link to a checkpoint has the file beside the link's target.
std::optional<fs::path> beside(const fs::path& checkpoint, const fs::path& name) {
  std::error_code error;
  for (const fs::path& own : {checkpoint, fs::canonical(checkpoint, error)}) {
    if (fs::exists(own.parent_path() / name, error)) return own.parent_path() / name;
  }
  return std::nullopt;
}

StoredWeights verbatim_tensors(const std::shared_ptr<const SafetensorsFile>& file) {
  StoredWeights weights;
  for (const auto& [name, entry] : file->entries()) {
    StoredWeight& weight = weights[name] = {.shape = entry.shape, .dtype = entry.dtype};
    if (entry.dtype == "C64") weight.shape.pop_back();
    weight.verbatim = {entry.bytes.size(),
                       [file, start = entry.bytes.begin](int64_t first, std::span<std::byte> bytes) {
                         file->read_bytes(start + first, bytes);
                       }};
  }
  return weights;
}

// From the folder that the record was made of, or from beside a checkpoint of it.
std::optional<StoredWeights> other_tensors_in(const fs::path& source, const ModelFiles& files) {
  if (std::error_code ignored; !fs::is_directory(source, ignored)) {
    const std::optional<fs::path> file = beside(source, others_file(files));
    return file ? std::optional(verbatim_tensors(std::make_shared<SafetensorsFile>(*file))) : std::nullopt;
  }
  ModelFiles now;
  record_multimodal_folder(source, now);
  if (others_file(now) != others_file(files)) return std::nullopt;
  StoredWeights weights;
  for (auto& file : open_safetensors_folder(source)) weights.merge(verbatim_tensors(std::move(file)));
  std::erase_if(weights, [multimodal = is_multimodal_run(files)](const auto& own) {
    return !is_other_tensor(own.first, multimodal);
  });
  return weights;
}

}  // namespace

std::string text_model_name(const std::string& name) {
  if (name.starts_with("language_model.lm_head")) return replace_prefix(name, "language_model.", "");
  for (const std::string_view prefix :
       {module_prefix, std::string_view("language_model.model."), std::string_view("language_model.")}) {
    if (name.starts_with(prefix)) return replace_prefix(name, prefix, text_prefix);
  }
  return name;
}

std::string multimodal_module_name(const std::string& name) { return replace_prefix(name, text_prefix, module_prefix); }

bool is_other_tensor(const std::string& stored_name, bool multimodal) {
  const std::string name = text_model_name(stored_name);
  const bool in_text_model = name != stored_name || name == head_tensor || is_embedding(name) ||
                             name.starts_with("model.layers.") || name.starts_with("model.norm.");
  return multimodal ? !in_text_model : name.starts_with("mtp.");
}

bool is_multimodal_folder(const fs::path& folder) {
  const fs::path file = folder / config_file;
  return !is_bare_weights(folder) && is_multimodal_config(read_file(file, largest_config), file);
}

void record_multimodal_folder(const fs::path& folder, ModelFiles& files) {
  const std::string fingerprint = weights_fingerprint({.init_from = folder});
  if (fingerprint.empty() || is_bare_weights(folder))
    return;  // Weights that cannot be read are refused when they are loaded.
  const bool multimodal = is_multimodal_folder(folder);
  json record = json::object();
  for (const auto& file : open_safetensors_folder(folder)) {
    for (const auto& [name, entry] : file->entries()) {
      constexpr std::string_view last = "norm.weight";
      if (is_other_tensor(name, multimodal)) record["others"] = fmt::format("others-{}.safetensors", fingerprint);
      if (multimodal && text_model_name(name) == "model.norm.weight")
        record["prefix"] = name.substr(0, name.size() - last.size());
    }
  }
  if (!record.empty()) files[multimodal_record] = record.dump();
  for (const char* name : processor_files) {
    if (multimodal && fs::exists(folder / name)) files[name] = read_file(folder / name, largest_config);
  }
}

bool is_multimodal_run(const ModelFiles& files) { return peek_json(files, multimodal_record).contains("prefix"); }

void keep_other_tensors(const ModelFiles& files, const ModelSettings& model, const std::optional<fs::path>& checkpoint,
                        const fs::path& folder) {
  const fs::path file = folder / others_file(files);
  if (others_file(files).empty() || fs::exists(file)) return;
  std::optional<StoredWeights> weights = checkpoint ? other_tensors_in(*checkpoint, files) : std::nullopt;
  if (std::error_code ignored; !weights && model.init_from && fs::exists(*model.init_from, ignored))
    weights = other_tensors_in(locate_pretrained(model).base, files);
  if (!weights)
    return warn(
        fmt::format("{} is missing. It holds the tensors that are no part of the text model, and an export needs it",
                    file.string()));
  make_directories(folder);
  write_safetensors_file(*weights, partial_path(file), DType::f32, {{"format", "pt"}});
  rename_durably(partial_path(file), file);
  note(fmt::format("saved {}: {} tensors that are no part of the text model", file.string(), weights->size()));
}

void restore_multimodal_weights(const ModelFiles& files, const fs::path& checkpoint, StoredWeights& weights) {
  if (is_multimodal_run(files)) {
    const std::string prefix = text_in(peek_json(files, multimodal_record), "prefix");
    const std::string head = prefix == "language_model.model." ? "language_model.lm_head.weight" : head_tensor;
    for (auto& [name, weight] : std::exchange(weights, {}))
      weights[name == head_tensor ? head : replace_prefix(name, text_prefix, prefix)] = std::move(weight);
  }
  if (others_file(files).empty()) return;
  std::optional<StoredWeights> others = other_tensors_in(checkpoint, files);
  if (!others) {
    refuse(
        "{}: the tensors that are no part of its text model are in {}, which is not in the same folder. Copy that file "
        "from the run's checkpoints, or "
        "give the run its model.init_from and train again, which writes it",
        checkpoint.string(), others_file(files).string());
  }
  weights.merge(*others);
}

}  // namespace tessera
