#include "preference_pairs.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

namespace tessera {

PreferencePairs::PreferencePairs(TokenStream& stream, const TokenRequest& request)
    : stream_(stream), length_(request.sequence_length) {
  const auto has_reply = [&](Range tokens) { return stream.has_scored_target(tokens); };
  for (const std::vector<TokenSpan>& spans : spans_of(stream, request)) {
    for (const TokenSpan& span : spans) {
      std::vector<int64_t> lengths(span.documents.size());
      int64_t start = stream.read_lengths(span.documents.begin, lengths);
      for (size_t index = 0; index < lengths.size(); start += lengths[index] + lengths[index + 1], index += 2) {
        const std::vector<Range> pair = cut(start, lengths[index], lengths[index + 1]);
        const auto [shorter, longer] = std::minmax(lengths[index], lengths[index + 1]);
        const bool truncated = longer > length_ + 1;
        if (shorter < 2 || (truncated && !std::ranges::all_of(pair, has_reply))) {
          ++dropped_;
          continue;
        }
        first_documents_.push_back(span.documents.begin + static_cast<int64_t>(index));
        inputs_ += pair[0].size() + pair[1].size() - 2;
        truncated_ += truncated ? 1 : 0;
      }
    }
  }
}

std::vector<Range> PreferencePairs::cut(int64_t start, int64_t chosen, int64_t rejected) const {
  return {{start, start + std::min(chosen, length_ + 1)},
          {start + chosen, start + chosen + std::min(rejected, length_ + 1)}};
}

std::vector<Range> PreferencePairs::documents_of(int64_t sample) const {
  std::array<int64_t, 2> lengths{};
  const int64_t start = stream_.read_lengths(first_documents_[sample], lengths);
  return cut(start, lengths[0], lengths[1]);
}

std::string PreferencePairs::summary() const {
  return fmt::format(
      "{} pairs; {} truncated to data.sequence_length + 1 = {} tokens, and {} dropped whose prompt fills those",
      samples(), truncated_, length_ + 1, dropped_);
}

std::string PreferencePairs::describe_padding() const {
  const double filled = static_cast<double>(inputs_) / static_cast<double>(samples() * 2 * length_);
  return fmt::format("{:.0f}% of the samples is padding", 100 * (1 - filled));
}

}  // namespace tessera
