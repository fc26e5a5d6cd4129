#pragma once

#include "token_samples.hpp"

namespace tessera {

// A sample is a chosen conversation and the rejected one, each cut to the sequence length. As in TRL, a pair whose
// prompt leaves no room for a reply is dropped.
class PreferencePairs : public TokenSamples {
 public:
  PreferencePairs(TokenStream& stream, const TokenRequest& request);

  int64_t samples() const override { return std::ssize(first_documents_); }
  std::vector<Range> documents_of(int64_t sample) const override;
  std::string summary() const override;
  std::string describe_padding() const override;

 private:
  std::vector<Range> cut(int64_t start, int64_t chosen, int64_t rejected) const;

  TokenStream& stream_;
  int64_t length_;
  std::vector<int64_t> first_documents_;
  int64_t inputs_ = 0, truncated_ = 0, dropped_ = 0;
};

}  // namespace tessera
