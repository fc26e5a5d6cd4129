#pragma once

#include <algorithm>
#include <bit>
#include <type_traits>
#include <vector>

#include "tessera/core/error.hpp"
#include "tessera/data/token_reader.hpp"
#include "tessera/storage/files.hpp"

namespace tessera {

static_assert(std::endian::native == std::endian::little, "Token files other than HDF5 are little-endian");

// Tokens from byte `header` to the end of a file.
template <class Token>
class FlatTokens : public TokenReader {
 public:
  explicit FlatTokens(const std::filesystem::path& path, int64_t header = 0)
      : file_(path, File::Mode::read), header_(header), bytes_(file_.size() - header) {
    if (bytes_ % width != 0) {
      refuse("{}: has {} bytes, which is not a whole number of uint{} tokens; it is cut short, or data.format is wrong",
             path.string(), bytes_, 8 * width);
    }
  }

  int64_t size() const override { return bytes_ / width; }

  void read(int64_t first, std::span<int64_t> tokens, std::span<uint8_t> scored) const override {
    std::vector<Token> stored(tokens.size());
    file_.read(header_ + first * width, std::as_writable_bytes(std::span(stored)));
    std::ranges::copy(stored, tokens.begin());
    if constexpr (std::is_signed_v<Token>) {
      if (const auto bad = std::ranges::find_if(tokens, [](int64_t token) { return token < 0; }); bad != tokens.end()) {
        refuse("{}: the token at offset {} is {}, which is outside every vocabulary", file_.path().string(),
               first + (bad - tokens.begin()), *bad);
      }
    }
    std::ranges::fill(scored, 1);
  }

 private:
  static constexpr int64_t width = sizeof(Token);

  File file_;
  int64_t header_, bytes_;
};

}  // namespace tessera
