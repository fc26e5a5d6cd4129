#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "tessera/deck/settings.hpp"

namespace tessera {

// Whether an HDF5 file has /tokens.
bool has_hdf5_tokens(const std::filesystem::path& file);

bool has_text_extension(const std::filesystem::path& file);

// The .bin file if `name` is only the prefix of a Megatron pair; otherwise `name`.
std::filesystem::path with_megatron_extension(const std::filesystem::path& name, DataFormat format);

struct DocumentsDescription {
  int64_t count = 0, shortest = 0, longest = 0;  // Lengths are in tokens.
};

struct TokenFileDescription {
  std::string format;  // As data.format spells it; never auto.
  int64_t tokens = 0;
  int64_t smallest_token = 0, largest_token = 0;
  int64_t scored = 0;  // Tokens that no loss mask hides.
  std::optional<DocumentsDescription> documents;
  int64_t missing_chunks = 0;  // Of /tokens, never written.
};

// Reads, and so verifies, the whole file. A negative token is refused, as no vocabulary holds it.
TokenFileDescription describe_token_file(const std::filesystem::path& file, DataFormat format);

}  // namespace tessera
