#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

#include "tessera/data/token_data.hpp"

namespace tessera::test {

using Tokens = std::vector<int32_t>;

template <class Token>
std::string bytes_of(const std::vector<Token>& tokens) {
  return {reinterpret_cast<const char*>(tokens.data()), tokens.size() * sizeof(Token)};
}

template <class Token>
std::vector<Token> counting(int64_t count) {
  std::vector<Token> tokens(count);
  std::iota(tokens.begin(), tokens.end(), Token{0});
  return tokens;
}

inline TokenData open_tokens(const std::vector<std::string>& patterns, DataFormat format = DataFormat::automatic,
                             int64_t length = 3, int64_t vocab_size = 1 << 30) {
  return TokenData({"data.train", patterns, format, length, vocab_size});
}

inline TokenData open_packed(const std::vector<std::string>& patterns, Packing packing) {
  return TokenData({"data.train", patterns, DataFormat::automatic, 3, 1 << 30, packing});
}

// The inputs, then the targets.
inline Tokens sample_of(const TokenData& data, int64_t sample) {
  Batch batch = data.padding(1);
  data.fill(std::array{BatchSlot{sample, &batch, 0}}, {});
  Tokens both = batch.feed<int32_t>("tokens");
  std::ranges::copy(batch.feed<int32_t>("targets"), std::back_inserter(both));
  return both;
}

}  // namespace tessera::test
