#include "tessera/data/token_reader.hpp"

#include "tessera/core/error.hpp"
#include "token_flat.hpp"

namespace tessera {

int64_t read_document_lengths(const DocumentIndex& index, int64_t tokens, int64_t first, std::span<int64_t> lengths) {
  std::vector<int64_t> starts(lengths.size() + 1);
  index.read_starts(first, starts);
  for (int64_t i = 0; i < std::ssize(starts); ++i) {
    const int64_t document = first + i;
    const int64_t least = document == index.documents() ? tokens : (i > 0 ? starts[i - 1] : 0);
    if (starts[i] < least || starts[i] > (document == 0 ? 0 : tokens)) {
      refuse("{}: document offset {} is {}; the offsets must ascend from 0 and end with the number of tokens, {}",
             index.name(), document, starts[i], tokens);
    }
    if (i > 0) lengths[i - 1] = starts[i] - starts[i - 1];
  }
  return starts.front();
}

std::unique_ptr<TokenReader> open_token_reader(const std::filesystem::path& file, DataFormat format,
                                               int64_t cache_bytes) {
  switch (format) {
    case DataFormat::text: return std::make_unique<FlatTokens<uint8_t>>(file);
    case DataFormat::uint16: return std::make_unique<FlatTokens<uint16_t>>(file);
    case DataFormat::uint32: return std::make_unique<FlatTokens<uint32_t>>(file);
    case DataFormat::hdf5: return open_hdf5_tokens(file, cache_bytes);
    case DataFormat::llmc: return open_llmc_tokens(file);
    case DataFormat::megatron: return open_megatron_tokens(file);
    case DataFormat::automatic: break;
  }
  fail("{}: opened before its format was identified", file.string());
}

}  // namespace tessera
