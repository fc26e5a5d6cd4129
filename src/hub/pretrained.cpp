#include "tessera/hub/pretrained.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "adapter.hpp"
#include "expert_names.hpp"
#include "model_files.hpp"
#include "multimodal.hpp"
#include "network_folder.hpp"
#include "safetensors.hpp"
#include "safetensors_weights.hpp"
#include "tessera/core/log.hpp"
#include "tessera/data/normalization_file.hpp"
#include "tessera/data/token_file.hpp"
#include "tessera/families/huggingface_config.hpp"
#include "tessera/models/layers.hpp"
#include "tessera/storage/files.hpp"
#include "tokenizer/generation_ids.hpp"
#include "tokenizer/tokenizer_settings.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// Otherwise it is a file, and should be a checkpoint.
bool is_folder(const fs::path& source, const char* key) {
  std::error_code error;
  const fs::file_status status = fs::status(source, error);
  if (error) {
    refuse(
        "{}: {}: {}. It must be on this file system: Tessera fetches nothing by name, so download a hub model "
        "first, with `hf download NAME --local-dir FOLDER`",
        key, source.string(), error.message());
  }
  if (source.extension() == ".safetensors" || source.filename() == config_file) {
    refuse("{}: {}: name the folder that holds this file", key, source.string());
  }
  if (fs::is_regular_file(status) &&
      (source.extension() == ".pt2" || source.extension() == ".pt" || source.extension() == ".pth"))
    refuse("{}: {}: is PyTorch's. Name the folder that scripts/import_torch.py makes of a torch.export archive", key,
           source.string());
  return fs::is_directory(status);
}

// Weights that cannot be read are refused when they are loaded. A plan does without them.
bool is_marked_as_bytes(const fs::path& folder) {
  try {
    return SafetensorsFile(folder / single_weights_file).metadata().contains(byte_tokens_mark);
  } catch (const Error&) {
    return false;
  }
}

bool trained_on_text(const DeckValues& deck) {
  if (!deck.contains("data.format") || !deck.contains("data.train")) return false;
  if (deck.at("data.format") != "auto") return deck.at("data.format") == "text";
  std::istringstream patterns(deck.at("data.train"));
  for (std::string pattern; std::getline(patterns, pattern, ',');) {
    if (has_text_extension(pattern.substr(0, pattern.find_last_not_of("\"'") + 1))) return true;
  }
  return false;
}

ModelFiles read_files_of(const fs::path& source, const char* key) {
  if (!is_folder(source, key)) return stored_model_files(read_checkpoint_header(source));
  ModelFiles files;
  const auto take = [&](const std::set<std::string>& names) {
    for (const std::string& name : names) {
      if (fs::exists(source / name)) files[name] = read_file(source / name, largest_model_file);
    }
  };
  take({config_file, generation_config_file, unused_file});
  take(tokenizer_files_in(source));
  take(tokenizer_modules(files));
  if (!has_tokenizer(files) && is_marked_as_bytes(source)) files[byte_tokens_mark] = "true";
  return files;
}

ModelFiles with_tokenizer(const ModelFiles& before, const fs::path& tokenizer) {
  const ModelFiles chosen = read_files_of(tokenizer, "model.tokenizer");
  if (!has_tokenizer(chosen)) {
    refuse("model.tokenizer: {} has no tokenizer files, such as tokenizer.json", tokenizer.string());
  }
  ModelFiles files = before;
  replace_tokenizer(files, chosen);
  follow_new_tokenizer(files, before, chosen);
  // A model trained from scratch has no configuration of its own, and takes the tokenizer's.
  if (!before.contains(config_file)) files.erase(config_file);
  for (const char* name : {config_file, generation_config_file}) {
    if (!files.contains(name) && chosen.contains(name)) files[name] = chosen.at(name);
  }
  return files;
}

}  // namespace

Architecture read_pretrained_architecture(const fs::path& source) {
  if (!is_folder(source, "model.init_from")) return architecture_of(read_checkpoint_header(source).deck, layer_kinds());
  const fs::path file = source / config_file;
  if (is_bare_weights(source)) {
    refuse(
        "model.init_from: {} has no {}; name a Hugging Face folder, or one checkpoint file of a run. A network's "
        "model.safetensors needs the layers in the deck",
        source.string(), config_file);
  }
  Architecture model = parse_huggingface_config(read_file(file, largest_config), file);
  if (model.tie_embeddings && stores_a_head_of_its_own(source)) {
    warn(
        fmt::format("{}: tie_word_embeddings is true, but lm_head.weight differs from the embedding; as in "
                    "transformers, the two are not tied",
                    file.string()));
    model.tie_embeddings = false;
  }
  return model;
}

Pretrained locate_pretrained(const ModelSettings& model) {
  const fs::path source = model.init_from.value_or("");
  const bool holds_adapter = is_folder(source, "model.init_from") && has_adapter(source);
  if (model.adapter) {
    if (!is_folder(*model.adapter, "model.adapter"))
      refuse("model.adapter: {} is a file; name a PEFT folder", model.adapter->string());
    if (!holds_adapter) return {source, *model.adapter};
    refuse("model.init_from: {} holds an adapter, and model.adapter names another; keep one of the two",
           source.string());
  }
  if (!holds_adapter) return {source};
  if (!is_bare_weights(source)) return {source, source};
  const fs::path named = base_named_by_adapter(source);
  for (const fs::path& base : {named, source / named}) {
    if (std::error_code ignored; !named.empty() && fs::exists(base, ignored)) return {base, source};
  }
  refuse(
      "model.init_from: {0} holds an adapter whose base model, '{1}', is not on this file system. Download that, name "
      "it in model.init_from, and set model.adapter = {0}",
      source.string(), named.string());
}

std::optional<LoraSettings> pretrained_lora(const ModelSettings& model) {
  const std::optional<Adapter> adapter = pretrained_adapter(locate_pretrained(model));
  return adapter ? std::optional(adapter->settings) : std::nullopt;
}

std::optional<Architecture> supplied_architecture(const ModelSettings& model, bool network) {
  const Pretrained source = locate_pretrained(model);
  if (network && source.adapter.empty() && fs::is_directory(source.base) && is_bare_weights(source.base))
    return std::nullopt;
  Architecture architecture = read_pretrained_architecture(source.base);
  if (!source.adapter.empty() && unties_embeddings(read_adapter(source.adapter))) architecture.tie_embeddings = false;
  return architecture;
}

bool has_only_config(const fs::path& source) {
  std::error_code error;
  if (!fs::is_directory(source, error) || is_bare_weights(source)) return false;
  // Such a file shows that weights were meant: in another format, or from a download that was cut off.
  const auto is_trace = [](const fs::directory_entry& entry) {
    const std::string name = entry.path().filename();
    return std::ranges::any_of(
        std::array{".safetensors", ".bin", ".pt", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".incomplete"},
        [&](const char* mark) { return name.find(mark) != std::string::npos; });
  };
  const auto has_trace = [&](const fs::path& folder) {
    return std::ranges::any_of(fs::directory_iterator(folder, error), is_trace);
  };
  const bool names_weights = peek_json({{config_file, read_file(source / config_file, largest_config)}}, config_file)
                                 .contains("transformers_weights");
  return !names_weights && !has_trace(source) && !error && !has_trace(source / ".cache/huggingface/download");
}

TrainingHints configured_hints(const fs::path& source) {
  if (std::error_code ignored; fs::is_regular_file(source, ignored)) {
    const DeckValues deck = read_checkpoint_header(source).deck;
    const auto is_set = [&](const char* key) { return deck.contains(key) && deck.at(key) != "auto"; };
    TrainingHints hints;
    if (is_set("model.balance_weight"))
      hints.balance_weight = std::strtod(deck.at("model.balance_weight").c_str(), nullptr);
    if (is_set("model.padding_token"))
      hints.padding_token = std::strtoll(deck.at("model.padding_token").c_str(), nullptr, 10);
    return hints;
  }
  if (is_bare_weights(source)) return {};
  return training_hints(read_file(source / config_file, largest_config), source / config_file);
}

std::optional<NetworkSource> network_source(const fs::path& source) {
  NetworkSource found{.file = source, .is_folder = is_folder(source, "model.init_from")};
  if (found.is_folder) {
    found.file /= network_file;
    if (!fs::exists(found.file)) return std::nullopt;
    const Deck deck = Deck::read(found.file, {}, layer_kinds());
    if (!deck.lists_layers()) refuse("{}: has no [layer.NAME] section", found.file.string());
    found.values = deck.written();
  } else {
    found.values = read_checkpoint_header(source).deck;
    if (architecture_of(found.values, layer_kinds()).family != Family::network) return std::nullopt;
  }
  return found;
}

std::optional<Normalization> read_pretrained_normalization(const fs::path& source) {
  if (!is_folder(source, "model.init_from"))
    return parse_normalization(read_checkpoint_header(source).normalization, source);
  const fs::path file = source / normalization_file;
  if (!fs::exists(file)) return std::nullopt;
  return normalization_from_json(read_file(file, largest_model_file), file);
}

ModelFiles stored_model_files(const CheckpointHeader& header) {
  ModelFiles files = header.model_files;
  if (!has_tokenizer(files) && trained_on_text(header.deck)) files[byte_tokens_mark] = "true";
  return files;
}

ModelFiles files_to_store(ModelFiles files, const DeckValues& deck) {
  if (trained_on_text(deck)) files.erase(byte_tokens_mark);
  return files;
}

ModelFiles read_model_files(const ModelSettings& model) {
  const Pretrained source = model.init_from ? locate_pretrained(model) : Pretrained{};
  ModelFiles files = model.init_from ? read_files_of(source.base, "model.init_from") : ModelFiles{};
  if (model.init_from && fs::is_directory(source.base)) {
    record_multimodal_folder(source.base, files);
    record_stacked_experts(source.base, files);
  }
  // An adapter is often saved with the tokenizer and the chat template of its own training.
  if (!source.adapter.empty() && source.adapter != source.base &&
      has_tokenizer(read_files_of(source.adapter, "model.adapter")))
    files = with_tokenizer(files, source.adapter);
  if (!model.tokenizer) return files;
  return with_tokenizer(files, *model.tokenizer);
}

ModelFiles reread_model_files(const ModelSettings& model, const ModelFiles& stored) {
  return model.init_from && model.tokenizer ? with_tokenizer(stored, *model.tokenizer) : read_model_files(model);
}

}  // namespace tessera
