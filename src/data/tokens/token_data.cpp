#include "tessera/data/token_data.hpp"

#include <xxhash.h>

#include <algorithm>

#include "tessera/core/arithmetic.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/units.hpp"
#include "tessera/kernels/step_values.hpp"
#include "tessera/storage/spread_windows.hpp"
#include "token_packing.hpp"

namespace tessera {
namespace {

// Checkpoints store the hashes, so these and the hashing below can never change.
constexpr int64_t file_windows = 8;
constexpr int64_t file_window = 4096;

struct Window {
  std::vector<int64_t> tokens;
  std::vector<uint8_t> scored;

  Window(TokenStream& stream, int64_t first, int64_t count) : tokens(count), scored(count) {
    stream.read(first, tokens, scored);
  }
};

uint64_t hash_tokens(TokenStream& stream, std::span<const Range> windows, uint64_t hash) {
  for (const Range range : windows) {
    const Window window(stream, range.begin, range.size());
    hash = XXH64(window.tokens.data(), range.size() * sizeof(int64_t), hash);
    hash = XXH64(window.scored.data(), range.size(), hash);
  }
  return hash;
}

// Detects uint32 tokens read as uint16: with a small vocabulary every upper half is 0, and passes all other checks.
void refuse_wider_tokens(TokenStream& stream, const TokenStream::Part& part) {
  constexpr int64_t looked_at = 256;
  if (part.format != DataFormat::uint16 || part.size < looked_at) return;
  const Window start(stream, part.start, looked_at);
  for (int64_t i = 1; i < looked_at; i += 2) {
    if (start.tokens[i] != 0) return;
  }
  if (std::ranges::max(start.tokens) == 0) return;
  refuse(
      "{}: every second token at its start is 0, as when uint32 tokens are read as uint16; set data.format to uint32",
      part.file.string());
}

// Stops at the first scored target, so only data that has none is read whole.
bool has_scored_target(TokenStream& stream, const TokenPacking& packing) {
  if (!std::ranges::all_of(stream.parts(), &TokenStream::Part::masked)) return true;
  for (int64_t sample = 0; sample < packing.samples(); ++sample) {
    const Range range = packing.tokens_of(sample);
    if (range.size() < 2) continue;
    if (std::ranges::max(Window(stream, range.begin + 1, range.size() - 1).scored) != 0) return true;
  }
  return false;
}

}  // namespace

struct TokenData::Stream {
  TokenStream files;
  int64_t sequence_length, vocab_size;
  TokenPacking packing;

  Stream(std::span<const std::filesystem::path> paths, DataFormat format, Packing kind, int64_t length,
         int64_t vocabulary)
      : files(paths, format, kind), sequence_length(length), vocab_size(vocabulary), packing(files, length, kind) {
    for (const TokenStream::Part& part : files.parts()) refuse_wider_tokens(files, part);
  }
};

TokenData::TokenData(const std::string& key, std::span<const std::string> patterns, DataFormat format,
                     int64_t sequence_length, int64_t vocab_size, Packing packing) {
  if (patterns.empty()) refuse("{} is missing; name files or glob patterns", key);
  try {
    stream_ =
        std::make_unique<Stream>(expand_token_patterns(patterns, format), format, packing, sequence_length, vocab_size);
  } catch (const Error& error) {
    throw Error(error.status(), fmt::format("{}: {}", key, error.what()));
  }
  if (samples() == 0) {
    refuse("{}: {}{} has {} tokens, but one sample needs data.sequence_length + 1 = {}", key, patterns.front(),
           patterns.size() > 1 ? " with the rest" : "", tokens(), sequence_length + 1);
  }
  if (!has_scored_target(stream_->files, stream_->packing)) {
    refuse("{}: no target of {}{} is scored: /loss_mask is 0 wherever the samples reach ({}). {}", key,
           patterns.front(), patterns.size() > 1 ? " and the rest" : "", stream_->packing.summary(),
           "Check the mask, or raise data.sequence_length if the replies lie past it");
  }
}

TokenData::~TokenData() = default;

int64_t TokenData::sequence_length() const { return stream_->sequence_length; }
int64_t TokenData::tokens() const { return stream_->files.size(); }
int64_t TokenData::samples() const { return stream_->packing.samples(); }
bool TokenData::has_documents() const { return stream_->files.documents() > 0; }

std::string TokenData::fingerprint() const {
  const std::vector<Range> windows = spread_windows({0, tokens()}, fingerprint_windows, fingerprint_window);
  return fmt::format("{}-{:016x}", tokens(), hash_tokens(stream_->files, windows, stream_->packing.hash()));
}

uint64_t TokenData::hash(Range items) const {
  return hash_tokens(stream_->files, spread_windows(items, file_windows, file_window), 0);
}

std::vector<DataFile> TokenData::files() const {
  std::vector<DataFile> all;
  for (const auto& part : stream_->files.parts())
    all.push_back({part.file, {part.start, part.start + part.size}, part.seams});
  return all;
}

std::vector<DataFormat> TokenData::formats() const {
  std::vector<DataFormat> all;
  for (const auto& part : stream_->files.parts()) all.push_back(part.format);
  return all;
}

void TokenData::read(int64_t sample, std::span<int32_t> inputs, std::span<int32_t> targets) const {
  const Range range = stream_->packing.tokens_of(sample);
  const int64_t vocab_size = stream_->vocab_size;
  const Window window(stream_->files, range.begin, range.size());
  const auto bad = std::ranges::find_if(window.tokens, [&](int64_t token) { return token >= vocab_size; });
  if (bad != window.tokens.end()) {
    const int64_t position = range.begin + (bad - window.tokens.begin());
    const TokenStream::Part& part = stream_->files.part_at(position);
    refuse("{}: the token at offset {} is {}, outside the vocabulary of 0 to {}; {}", part.file.string(),
           position - part.start, *bad, vocab_size - 1,
           part.format == DataFormat::text ? "each byte of text is a token, so set model.vocab_size to 256"
                                           : "check model.vocab_size, data.format and the tokenizer");
  }
  std::ranges::fill(inputs, 0);
  std::ranges::fill(targets, unscored);
  for (int64_t i = 0; i + 1 < range.size(); ++i) {
    inputs[i] = static_cast<int32_t>(window.tokens[i]);
    targets[i] = window.scored[i + 1] != 0 ? static_cast<int32_t>(window.tokens[i + 1]) : unscored;
  }
}

std::string TokenData::summary() const {
  return fmt::format("{} tokens in {}", format_count(static_cast<double>(tokens())), stream_->packing.summary());
}

Batch TokenData::padding(int64_t rows) const {
  const int64_t size = rows * sequence_length();
  return {.feeds = {{"tokens", std::vector<int32_t>(size)}, {"targets", std::vector<int32_t>(size, unscored)}}};
}

void TokenData::fill(std::span<const BatchSlot> slots, const std::stop_token& stop) const {
  const int64_t length = sequence_length();
  for (const auto& [sample, batch, row] : slots) {
    if (stop.stop_requested()) return;
    const auto targets = std::span(batch->feed<int32_t>("targets")).subspan(row * length, length);
    read(sample, std::span(batch->feed<int32_t>("tokens")).subspan(row * length, length), targets);
    batch->scored += length - std::ranges::count(targets, unscored);
  }
}

}  // namespace tessera
