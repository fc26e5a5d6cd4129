// The input is a safetensors file or a JSON file of a model folder. With a mark in it, it is a header and the tensors'
// bytes, and gets the right length in front.
#include "hub/safetensors.hpp"

#include <array>

#include "fuzz.hpp"
#include "hub/model_files.hpp"
#include "hub/tokenizer/generation_ids.hpp"
#include "hub/tokenizer/tokenizer_record.hpp"
#include "hub/tokenizer/vocabulary.hpp"
#include "temporary_folder.hpp"
#include "tessera/data/normalization_file.hpp"
#include "tessera/deck/deck.hpp"
#include "tessera/families/huggingface_config.hpp"

namespace tessera::test {
namespace {

void read_tensors(const std::filesystem::path& folder) {
  for (const auto& file : open_safetensors_folder(folder)) {
    for (const auto& [name, entry] : file->entries()) {
      std::vector<float> values(std::min(element_count(entry.shape), entry.bytes.size()));
      file->read(name, 0, values);
    }
  }
}

// The input stands for all of a tokenizer's JSON files at once.
void read_tokenizer(const std::string& text) {
  ModelFiles files;
  for (const char* name : {config_file, tokenizer_json_file, tokenizer_config_file, special_tokens_file})
    files[name] = text;
  accepts([&] { parse_tokenizer_record(text, "tokens.h5"); });
  accepts([&] {
    const Vocabulary vocabulary(files, "fuzz");
    if (vocabulary.conflict_with(vocabulary)) fail("a tokenizer conflicts with itself");
    add_tokenizers_ids(files, 100);
    set_chat_format(files, {.templates = {{"default", "{{ eos_token }}"}}});
    replace_config(files, R"({"model_type": "qwen2"})");
  });
}

void read_json_files(const std::string& text) {
  static const TemporaryFolder sharded;
  sharded.write("shard", safetensors_header({{"a", {"F32", {1}, {0, 4}}}}, {}) + "1234");
  sharded.write(weights_index_file, text);
  accepts([&] { read_tensors(sharded.path("")); });
  accepts([&] { normalization_from_json(text, normalization_file); });
  read_tokenizer(text);
  Architecture model;
  if (!accepts([&] { model = Deck().architecture(parse_huggingface_config(text, "config.json"), "fuzz"); })) return;
  const std::string exported = write_huggingface_config(model, 0, DType::f32, text);
  if (parse_huggingface_config(exported, "config.json") != model) fail("the export describes another model");
}

}  // namespace

void fuzz(std::string_view input) {
  static const TemporaryFolder folder;
  std::string header = take_until(input, "<>");
  if (!input.empty()) {
    const auto length = same_bits<std::array<char, 8>>(header.size());
    header.insert(0, length.data(), length.size());
  } else if (header.starts_with('{')) {
    return read_json_files(header);
  }
  folder.write(single_weights_file, header.append(input));
  Vocabulary({{sentencepiece_file, header}}, "fuzz").is_bytes();
  accepts([&] { read_tensors(folder.path("")); });
}

}  // namespace tessera::test
