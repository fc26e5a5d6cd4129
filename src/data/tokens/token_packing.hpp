#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tessera/core/arithmetic.hpp"
#include "token_stream.hpp"

namespace tessera {

// Which tokens make each sample, as data.packing says. Threads may share one.
class TokenPacking {
 public:
  TokenPacking(TokenStream& stream, int64_t sequence_length, Packing packing);

  int64_t samples() const { return samples_; }
  // The sample's input tokens, and the following one, which is its last target.
  Range tokens_of(int64_t sample) const;
  // Of the documents' lengths, from a bounded number of reads; 0 without documents.
  uint64_t hash() const { return hash_; }
  // Such as "4 documents; 1 truncated to ...".
  std::string summary() const;

 private:
  // Consecutive samples: cut from `tokens` if there are any, and otherwise one document each.
  struct Stretch {
    int64_t first_sample = 0;
    Range tokens;
    int64_t first_document = 0;
  };
  struct Truncation {
    int64_t looked_at = 0, documents = 0, tokens = 0;
  };

  void survey_documents();
  void count_truncation(int64_t length);
  void split_text();
  void add_documents_of(const TokenStream::Part& part);
  void add_documents(Range documents);
  void add_text(Range tokens);
  bool is_text(int64_t start) const;

  TokenStream& stream_;
  int64_t length_;
  std::vector<Stretch> stretches_;
  int64_t samples_ = 0, document_samples_ = 0;
  uint64_t hash_ = 0;
  Truncation truncation_;
};

// The part of its data that a fingerprint reads. Checkpoints store the result, so these can never change.
inline constexpr int64_t fingerprint_windows = 256;
inline constexpr int64_t fingerprint_window = 16384;

}  // namespace tessera
