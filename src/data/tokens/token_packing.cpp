#include "token_packing.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "tessera/kernels/sequences/attention.hpp"

namespace tessera {

TokenPacking::TokenPacking(TokenStream& stream, const TokenRequest& request)
    : stream_(stream), length_(request.sequence_length) {
  const bool split = request.split.fraction > 0;
  if (stream.documents() == 0 && !split) {
    add_text({0, (stream.size() - 1) / length_ * length_ + 1});
    return;
  }
  if (request.packing == Packing::documents) {
    survey_lengths(stream, [&](std::span<const int64_t> lengths) {
      for (const int64_t length : lengths) count(length);
    });
  }
  // Text is laid end to end across the entries of a list, unless each is split on its own.
  TokenRequest whole = request;
  if (!split) whole.entry_files.clear();
  for (const std::vector<TokenSpan>& spans : spans_of(stream, whole)) {
    for (const auto& [tokens, documents] : spans) {
      if (documents.empty()) {
        add_text(tokens);
      } else if (request.packing == Packing::documents) {
        add_documents(documents);
      } else {
        add_conversations(documents);
      }
    }
  }
}

void TokenPacking::count(int64_t length) {
  ++lengths_.looked_at;
  lengths_.inputs += std::clamp<int64_t>(length - 1, 0, length_);
  if (length <= length_ + 1) return;
  ++lengths_.truncated;
  lengths_.lost_tokens += length - length_ - 1;
}

// Long text among them is split. A conversation must not be: later samples would have replies but no prompt.
void TokenPacking::add_conversations(Range documents) {
  constexpr int64_t read_together = 1 << 16;
  int64_t not_added = documents.begin;
  for (int64_t document = documents.begin; document < documents.end;) {
    std::vector<int64_t> lengths(std::min(read_together, documents.end - document));
    int64_t start = stream_.read_lengths(document, lengths);
    for (const int64_t length : lengths) {
      if (length > length_ + 1 && stream_.is_text(start, length_)) {
        add_documents({not_added, document});
        add_text({start, start + length});
        not_added = document + 1;
      } else {
        count(length);
      }
      start += length;
      ++document;
    }
  }
  add_documents({not_added, documents.end});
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

std::vector<Range> TokenPacking::documents_of(int64_t sample) const {
  const Stretch& stretch = *std::prev(std::ranges::upper_bound(stretches_, sample, {}, &Stretch::first_sample));
  const int64_t index = sample - stretch.first_sample;
  if (!stretch.tokens.empty()) {
    const int64_t start = stretch.tokens.begin + index * length_;
    return {{start, std::min(start + length_ + 1, stretch.tokens.end)}};
  }
  const Range tokens = stream_.tokens_of({stretch.first_document + index, stretch.first_document + index + 1});
  return {{tokens.begin, std::min(tokens.end, tokens.begin + length_ + 1)}};
}

std::string TokenPacking::summary() const {
  if (document_samples_ == 0) return fmt::format("{} samples", samples_);
  const char* about = lengths_.looked_at != document_samples_ ? "about " : "";
  const auto in_all = [&](int64_t found) {
    return std::llround(static_cast<double>(found) * static_cast<double>(document_samples_) /
                        static_cast<double>(lengths_.looked_at));
  };
  std::string text;
  if (samples_ > document_samples_) text = fmt::format("{} samples of text and ", samples_ - document_samples_);
  text += fmt::format("{} document{}; {}{} truncated to data.sequence_length + 1 = {} tokens", document_samples_,
                      document_samples_ > 1 ? "s" : "", about, in_all(lengths_.truncated), length_ + 1);
  if (lengths_.lost_tokens == 0) return text;
  const int64_t lost = in_all(lengths_.lost_tokens);
  return text + fmt::format(", which leaves out {}{} tokens ({:.3g}%)", about, lost,
                            100 * static_cast<double>(lost) / static_cast<double>(stream_.size()));
}

std::string TokenPacking::describe_padding() const {
  if (document_samples_ == 0) return {};
  const double empty = 1 - static_cast<double>(lengths_.inputs) / static_cast<double>(lengths_.looked_at * length_);
  const double padding = empty * static_cast<double>(document_samples_) / static_cast<double>(samples_);
  std::string text = fmt::format("{:.0f}% of the samples is padding", 100 * padding);
  // A row holds only so many documents.
  const double gain = std::min(1 / (1 - padding), static_cast<double>(kernels::most_documents(length_)));
  if (gain < 1.05) return text;
  return text + fmt::format("; with data.packing = packed, an epoch would be about {:.1f} times as fast", gain);
}

}  // namespace tessera
