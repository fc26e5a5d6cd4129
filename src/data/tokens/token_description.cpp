#include <algorithm>
#include <vector>

#include "tessera/data/token_file.hpp"
#include "tessera/data/token_reader.hpp"
#include "tessera/storage/hdf5_storage.hpp"

namespace tessera {
namespace {

constexpr int64_t block = int64_t{1} << 18;

DocumentsDescription describe_documents(const TokenReader& reader) {
  const auto index = reader.open_documents();
  DocumentsDescription result{.count = index->documents(), .shortest = INT64_MAX};
  std::vector<int64_t> lengths;
  for (int64_t first = 0; first < result.count; first += block) {
    lengths.resize(std::min(block, result.count - first));
    read_document_lengths(*index, reader.size(), first, lengths);
    result.shortest = std::min(result.shortest, std::ranges::min(lengths));
    result.longest = std::max(result.longest, std::ranges::max(lengths));
  }
  return result;
}

}  // namespace

TokenFileDescription describe_token_file(const std::filesystem::path& file, DataFormat format) {
  format = identify_token_format(file, format);
  const auto reader = open_token_reader(file, format, 0);
  reader->survey();
  TokenFileDescription result{
      .format = std::string(name_of(format)), .tokens = reader->size(), .smallest_token = INT64_MAX};
  std::vector<int64_t> tokens;
  std::vector<uint8_t> scored;
  for (int64_t first = 0; first < result.tokens; first += block) {
    tokens.resize(std::min(block, result.tokens - first));
    scored.resize(tokens.size());
    reader->read(first, tokens, scored);
    result.smallest_token = std::min(result.smallest_token, std::ranges::min(tokens));
    result.largest_token = std::max(result.largest_token, std::ranges::max(tokens));
    result.scored += std::ranges::count(scored, 1);
  }
  reader->verify_rest();
  if (format == DataFormat::hdf5) {
    const std::string what = file.string() + ": /tokens";
    result.missing_chunks =
        hdf5::count_missing_chunks(hdf5::open_dataset(hdf5::open_read_only(file), "/tokens", what), what);
  }
  if (reader->has_documents()) result.documents = describe_documents(*reader);
  return result;
}

}  // namespace tessera
