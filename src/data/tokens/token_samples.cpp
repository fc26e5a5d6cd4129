#include "token_samples.hpp"

#include <algorithm>

#include "tessera/storage/spread_windows.hpp"

namespace tessera {
namespace {

// For files that follow one another and are read alike.
void add_spans(TokenStream& stream, const TokenRequest& request, const TokenStream::Part& first,
               const TokenStream::Part& last, std::vector<TokenSpan>& spans) {
  if (first.documents == 0) {
    constexpr int64_t shortest = 1 << 14;
    for (const Range tokens : request.split.ranges_of({first.start, last.start + last.size}, shortest))
      spans.push_back({tokens});
    return;
  }
  const int64_t together = request.pairs ? 2 : 1;
  const Range units = {first.first_document / together, (last.first_document + last.documents) / together};
  for (const Range own : request.split.ranges_of(units)) {
    const Range documents = {own.begin * together, own.end * together};
    spans.push_back({stream.tokens_of(documents), first.by_documents ? documents : Range{}});
  }
}

}  // namespace

EntrySpans spans_of(TokenStream& stream, const TokenRequest& request) {
  std::span<const TokenStream::Part> parts = stream.parts();
  EntrySpans entries;
  for (size_t entry = 0; !parts.empty(); ++entry) {
    const bool last_entry = entry + 1 >= request.entry_files.size();
    auto own = parts.first(last_entry ? parts.size() : std::min<size_t>(request.entry_files[entry], parts.size()));
    parts = parts.subspan(own.size());
    std::vector<TokenSpan>& spans = entries.emplace_back();
    while (!own.empty()) {
      const auto other = std::ranges::find_if(own, [&](const TokenStream::Part& part) {
        return part.by_documents != own.front().by_documents || (part.documents > 0) != (own.front().documents > 0);
      });
      add_spans(stream, request, own.front(), other[-1], spans);
      own = {other, own.end()};
    }
  }
  return entries;
}

void survey_lengths(TokenStream& stream, const std::function<void(std::span<const int64_t>)>& visit) {
  for (const Range window : spread_windows({0, stream.documents()}, fingerprint_windows, fingerprint_window)) {
    std::vector<int64_t> lengths(window.size());
    stream.read_lengths(window.begin, lengths);
    visit(lengths);
  }
}

}  // namespace tessera
