#include "token_packing.hpp"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cmath>

#include <fmt/core.h>

#include "tessera/storage/spread_windows.hpp"

namespace tessera {

TokenPacking::TokenPacking(TokenStream& stream, int64_t sequence_length, Packing packing)
    : stream_(stream), length_(sequence_length) {
  if (stream.documents() == 0) {
    add_text({0, (stream.size() - 1) / length_ * length_ + 1});
    return;
  }
  survey_documents();
  if (packing == Packing::documents) {
    add_documents({0, stream.documents()});
  } else {
    split_text();
  }
}

void TokenPacking::survey_documents() {
  for (const Range window : spread_windows({0, stream_.documents()}, fingerprint_windows, fingerprint_window)) {
    std::vector<int64_t> lengths(window.size());
    stream_.read_lengths(window.begin, lengths);
    for (const int64_t length : lengths) count_truncation(length);
    hash_ = XXH64(lengths.data(), lengths.size() * sizeof(int64_t), hash_);
  }
}

void TokenPacking::count_truncation(int64_t length) {
  ++truncation_.looked_at;
  if (length <= length_ + 1) return;
  ++truncation_.documents;
  truncation_.tokens += length - length_ - 1;
}

// Files without conversations are laid end to end, as they would be in a list of their own.
void TokenPacking::split_text() {
  truncation_ = {};
  int64_t text_start = 0;
  for (const TokenStream::Part& part : stream_.parts()) {
    if (part.documents == 0) continue;
    add_text({text_start, part.start});
    add_documents_of(part);
    text_start = part.start + part.size;
  }
  add_text({text_start, stream_.size()});
}

void TokenPacking::add_documents_of(const TokenStream::Part& part) {
  constexpr int64_t read_together = 1 << 16;
  const int64_t end = part.first_document + part.documents;
  int64_t not_added = part.first_document;
  for (int64_t document = part.first_document; document < end;) {
    std::vector<int64_t> lengths(std::min(read_together, end - document));
    int64_t start = stream_.read_lengths(document, lengths);
    for (const int64_t length : lengths) {
      if (length > length_ + 1 && is_text(start)) {
        add_documents({not_added, document});
        add_text({start, start + length});
        not_added = document + 1;
      } else {
        count_truncation(length);
      }
      start += length;
      ++document;
    }
  }
  add_documents({not_added, end});
}

// A conversation starts with an unscored prompt. It must not be split: later samples would have replies but no prompt.
bool TokenPacking::is_text(int64_t start) const {
  std::vector<int64_t> tokens(std::min<int64_t>(length_, 256));
  std::vector<uint8_t> scored(tokens.size());
  stream_.read(start + 1, tokens, scored);
  return std::ranges::min(scored) != 0;
}

void TokenPacking::add_documents(Range documents) {
  if (documents.empty()) return;
  stretches_.push_back({.first_sample = samples_, .first_document = documents.begin});
  samples_ += documents.size();
  document_samples_ += documents.size();
}

void TokenPacking::add_text(Range tokens) {
  if (tokens.size() < 2) return;
  stretches_.push_back({.first_sample = samples_, .tokens = tokens});
  samples_ += ceil_divide(tokens.size() - 1, length_);
}

Range TokenPacking::tokens_of(int64_t sample) const {
  const Stretch& stretch = *std::prev(std::ranges::upper_bound(stretches_, sample, {}, &Stretch::first_sample));
  const int64_t index = sample - stretch.first_sample;
  if (!stretch.tokens.empty()) {
    const int64_t start = stretch.tokens.begin + index * length_;
    return {start, std::min(start + length_ + 1, stretch.tokens.end)};
  }
  std::array<int64_t, 1> length{};
  const int64_t start = stream_.read_lengths(stretch.first_document + index, length);
  return {start, start + std::min(length[0], length_ + 1)};
}

std::string TokenPacking::summary() const {
  if (document_samples_ == 0) return fmt::format("{} samples", samples_);
  const char* about = truncation_.looked_at < document_samples_ ? "about " : "";
  const auto in_all = [&](int64_t found) {
    return std::llround(static_cast<double>(found) * static_cast<double>(document_samples_) /
                        static_cast<double>(truncation_.looked_at));
  };
  std::string text;
  if (samples_ > document_samples_) text = fmt::format("{} samples of text and ", samples_ - document_samples_);
  text += fmt::format("{} document{}; {}{} truncated to data.sequence_length + 1 = {} tokens", document_samples_,
                      document_samples_ > 1 ? "s" : "", about, in_all(truncation_.documents), length_ + 1);
  if (truncation_.tokens == 0) return text;
  const int64_t lost = in_all(truncation_.tokens);
  return text + fmt::format(", which leaves out {}{} tokens ({:.3g}%)", about, lost,
                            100 * static_cast<double>(lost) / static_cast<double>(stream_.size()));
}

}  // namespace tessera
