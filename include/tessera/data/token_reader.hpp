#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tessera/deck/settings.hpp"

namespace tessera {

// Where a file's documents lie. Nothing is checked until one is opened, as a stream does not need it.
class DocumentIndex {
 public:
  virtual ~DocumentIndex() = default;

  // The file and, if there is one, the dataset.
  virtual std::string name() const = 0;
  virtual int64_t documents() const = 0;
  // In tokens, where documents `first` onwards begin; the one after the last begins at the file's end.
  virtual void read_starts(int64_t first, std::span<int64_t> starts) const = 0;
};

// One open token file. A new format adds one of these, and a case to open_token_reader.
class TokenReader {
 public:
  virtual ~TokenReader() = default;

  virtual int64_t size() const = 0;
  // The most memory that it holds while it is open.
  virtual int64_t cache_bytes() const { return 0; }
  // Once a job: refuses now the gaps in the file that a later read would find.
  virtual void survey() const {}
  // Tokens `first` onwards, none of them negative, and for each 1, or 0 if the loss mask hides it.
  virtual void read(int64_t first, std::span<int64_t> tokens, std::span<uint8_t> scored) const = 0;

  // As DataFile::seams.
  virtual std::set<int64_t> seams() const { return {}; }

  virtual bool has_mask() const { return false; }
  virtual bool has_documents() const { return false; }
  // Whether its documents are preference pairs: a chosen conversation, then the rejected one.
  virtual bool holds_pairs() const { return false; }
  // Only where it has documents.
  virtual std::unique_ptr<DocumentIndex> open_documents() const { return nullptr; }
  // Whatever reading all tokens and documents would leave unchecked.
  virtual void verify_rest() const {}
};

// The lengths of documents `first` onwards, in a file of `tokens`; it returns where the first begins. Refuses
// offsets that do not ascend from 0 to the file's end.
int64_t read_document_lengths(const DocumentIndex& index, int64_t tokens, int64_t first, std::span<int64_t> lengths);

// As data.format spells it.
std::string_view name_of(DataFormat format);
// Settles `auto`, and refuses a file whose signature says that it is something else.
DataFormat identify_token_format(const std::filesystem::path& file, DataFormat format);

// `format` is not `auto`. `cache_bytes` is for decompressed data; a reader takes more only if one block needs it.
std::unique_ptr<TokenReader> open_token_reader(const std::filesystem::path& file, DataFormat format,
                                               int64_t cache_bytes);
std::unique_ptr<TokenReader> open_hdf5_tokens(const std::filesystem::path& file, int64_t cache_bytes);
std::unique_ptr<TokenReader> open_llmc_tokens(const std::filesystem::path& file);
// `file` is the .bin or the .idx.
std::unique_ptr<TokenReader> open_megatron_tokens(const std::filesystem::path& file);

inline constexpr std::string_view megatron_signature{"MMIDIDX\0", 8};
// In bytes, as the index gives it.
int64_t megatron_token_width(const std::filesystem::path& index);
// By the first bytes of a file: llm.c's magic number, and then its version as well.
bool has_llmc_magic(std::string_view start);
bool has_llmc_signature(std::string_view start);

// As expand_patterns, but a Megatron pair may be named by its prefix, and counts once where a pattern matches both.
std::vector<std::filesystem::path> expand_token_patterns(std::span<const std::string> patterns, DataFormat format);

}  // namespace tessera
