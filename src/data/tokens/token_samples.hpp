#pragma once

#include <string>
#include <vector>

#include "token_stream.hpp"

namespace tessera {

// Consecutive tokens that a run may use.
struct TokenSpan {
  Range tokens;
  Range documents;  // Empty unless the packing goes by them.
};
using EntrySpans = std::vector<std::vector<TokenSpan>>;

// The request's side of the stream, for each entry of its list.
EntrySpans spans_of(TokenStream& stream, const TokenRequest& request);

// Which tokens make each sample. Threads may share one.
class TokenSamples {
 public:
  virtual ~TokenSamples() = default;

  virtual int64_t samples() const = 0;
  // For each document of the sample: its input tokens, and the following one, which is its last target.
  virtual std::vector<Range> documents_of(int64_t sample) const = 0;
  // Such as "4 documents; 1 truncated to ...".
  virtual std::string summary() const = 0;
  // As DataSource's.
  virtual std::string describe_padding() const = 0;
};

// The part of its data that a fingerprint reads. Checkpoints store the result, so these can never change.
inline constexpr int64_t fingerprint_windows = 256;
inline constexpr int64_t fingerprint_window = 16384;

// Calls visit(lengths) for a bounded number of the stream's documents, spread over them all.
void survey_lengths(TokenStream& stream, const std::function<void(std::span<const int64_t>)>& visit);

}  // namespace tessera
