#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tessera/checkpoint/checkpoint.hpp"
#include "tokenizer_settings.hpp"

// What prepare_text.py stores under /tokenizer in a token file.
namespace tessera {

struct TokenizerRecord {
  std::string source;       // The name of the tokenizer's folder.
  std::string digest;       // Equal for records with equal files.
  ChatTemplates templates;  // Those that rendered the file's conversations.
  std::vector<int64_t> stop_tokens;
};

// Empty for an HDF5 file that has none.
std::string tokenizer_record_text(const std::filesystem::path& file);
TokenizerRecord parse_tokenizer_record(const std::string& text, const std::filesystem::path& file);

ModelFiles read_recorded_tokenizer(const std::filesystem::path& file);

}  // namespace tessera
