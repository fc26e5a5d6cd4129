#pragma once

#include "token_samples.hpp"

namespace tessera {

// Samples of consecutive tokens: a stretch of text, or one document.
class TokenPacking : public TokenSamples {
 public:
  TokenPacking(TokenStream& stream, const TokenRequest& request);

  int64_t samples() const override { return samples_; }
  std::vector<Range> documents_of(int64_t sample) const override;
  std::string summary() const override;
  std::string describe_padding() const override;

 private:
  // Consecutive samples: cut from `tokens` if there are any, and otherwise one document each.
  struct Stretch {
    int64_t first_sample = 0;
    Range tokens;
    int64_t first_document = 0;
  };
  // Of the documents that are one sample each, or of some of them.
  struct Lengths {
    int64_t looked_at = 0, inputs = 0;
    int64_t truncated = 0, lost_tokens = 0;
  };

  void count(int64_t length);
  void add_conversations(Range documents);
  void add_documents(Range documents);
  void add_text(Range tokens);

  TokenStream& stream_;
  int64_t length_;
  std::vector<Stretch> stretches_;
  int64_t samples_ = 0, document_samples_ = 0;
  Lengths lengths_;
};

}  // namespace tessera
