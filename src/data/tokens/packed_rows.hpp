#pragma once

#include <array>

#include "token_samples.hpp"

namespace tessera {

// data.packing = packed. The documents are packed a window at a time, and only each window's number of rows is kept, so
// reading a row packs its window again.
class PackedRows : public TokenSamples {
 public:
  PackedRows(TokenStream& stream, const TokenRequest& request);

  // Before any other use. The sum of what `count` gives for every part goes to `settle`.
  std::vector<int64_t> count(int part, int parts) const;
  void settle(std::span<const int64_t> counts);

  int64_t samples() const override { return first_rows_.back(); }
  std::vector<Range> documents_of(int64_t sample) const override;
  std::string summary() const override;
  std::string describe_padding() const override;

 private:
  using Window = std::vector<Range>;  // Of documents.
  // `count` gives the windows' rows, then `fates_`, then these.
  enum Total : uint8_t { documents, inputs, truncated, dropped, lost_tokens, total_count };
  // What becomes of a document that has a mask and is longer than a row. A conversation is dropped if no reply is left.
  enum class Fate : uint8_t { truncate, split, drop };
  using Totals = std::array<int64_t, total_count>;

  // Calls visit(first token, length, pieces) for each run of equal pieces of a document. Returns the totals.
  // fate_of(document, first token) is asked about each that is longer than a row and has a mask.
  template <class FateOf, class Visit>
  Totals for_each_piece(const Window& window, const FateOf& fate_of, const Visit& visit) const;

  TokenStream& stream_;
  int64_t length_;
  std::vector<Window> windows_;
  std::vector<int64_t> first_rows_ = {0};  // Of each window, and then the number of rows.
  // Two bits for each document, if any has a mask, since finding one's fate takes a read.
  std::vector<int64_t> fates_;
  Totals totals_{};
};

}  // namespace tessera
