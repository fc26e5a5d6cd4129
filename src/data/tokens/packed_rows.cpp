#include "packed_rows.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "best_fit.hpp"
#include "tessera/kernels/sequences/attention.hpp"

namespace tessera {
namespace {

// Without the sign bit, so that the ranks' words can be summed.
constexpr int64_t fates_in_word = 31;

}  // namespace

PackedRows::PackedRows(TokenStream& stream, const TokenRequest& request)
    : stream_(stream), length_(request.sequence_length) {
  // A window wastes half a row, and has at least 64 of them.
  const int64_t window_documents = std::max<int64_t>(1 << 14, 64 * kernels::most_documents(length_));
  for (const std::vector<TokenSpan>& spans : spans_of(stream, request)) {
    int64_t room = 0;
    for (const TokenSpan& span : spans) {
      for (Range rest = span.documents; !rest.empty();) {
        if (room == 0) {
          windows_.emplace_back();
          room = window_documents;
        }
        const int64_t taken = std::min(room, rest.size());
        windows_.back().push_back({rest.begin, rest.begin + taken});
        rest.begin += taken;
        room -= taken;
      }
    }
  }
  if (std::ranges::any_of(stream.parts(), &TokenStream::Part::masked))
    fates_.resize(ceil_divide(stream.documents(), fates_in_word));
}

// A document of n tokens takes n - 1 positions, since its last token is only a target. Long text is split. A long
// conversation loses its end instead, as later pieces would have replies but no prompt.
template <class FateOf, class Visit>
PackedRows::Totals PackedRows::for_each_piece(const Window& window, const FateOf& fate_of, const Visit& visit) const {
  Totals totals{};
  std::vector<int64_t> lengths;
  for (const Range range : window) {
    lengths.resize(range.size());
    int64_t start = stream_.read_lengths(range.begin, lengths);
    totals[documents] += range.size();
    for (int64_t document = range.begin; const int64_t length : lengths) {
      int64_t kept = std::max<int64_t>(length - 1, 0);
      const Fate fate = kept > length_ && stream_.part_at(start).masked ? fate_of(document, start) : Fate::split;
      if (fate != Fate::split) {
        ++totals[fate == Fate::drop ? dropped : truncated];
        const int64_t whole = std::exchange(kept, fate == Fate::drop ? 0 : length_);
        totals[lost_tokens] += whole - kept;
      }
      const int64_t whole_rows = kept < length_ ? 0 : kept / length_;
      if (whole_rows > 0) visit(start, length_, whole_rows);
      if (kept > whole_rows * length_) visit(start + whole_rows * length_, kept - whole_rows * length_, 1);
      totals[inputs] += kept;
      start += length;
      ++document;
    }
  }
  return totals;
}

std::vector<int64_t> PackedRows::count(int part, int parts) const {
  std::vector<int64_t> counts(windows_.size() + fates_.size() + total_count);
  const auto fate_of = [&](int64_t document, int64_t start) {
    Fate fate = Fate::split;
    if (!stream_.is_text(start, length_))
      fate = stream_.has_scored_target({start, start + length_ + 1}) ? Fate::truncate : Fate::drop;
    counts[windows_.size() + document / fates_in_word] |= static_cast<int64_t>(fate) << document % fates_in_word * 2;
    return fate;
  };
  const Range own = share(std::ssize(windows_), parts, part);
  for (int64_t index = own.begin; index < own.end; ++index) {
    std::vector<int64_t> pieces(length_ + 1);
    const auto totals = for_each_piece(
        windows_[index], fate_of, [&](int64_t /*first*/, int64_t length, int64_t count) { pieces[length] += count; });
    counts[index] = pack_best_fit(pieces, kernels::most_documents(length_));
    for (size_t total = 0; total < totals.size(); ++total) std::span(counts).last(total_count)[total] += totals[total];
  }
  return counts;
}

void PackedRows::settle(std::span<const int64_t> counts) {
  for (const int64_t rows : counts.first(windows_.size())) first_rows_.push_back(first_rows_.back() + rows);
  std::ranges::copy(counts.subspan(windows_.size(), fates_.size()), fates_.begin());
  std::ranges::copy(counts.last(total_count), totals_.begin());
}

std::vector<Range> PackedRows::documents_of(int64_t sample) const {
  const auto window = std::ranges::upper_bound(first_rows_, sample) - first_rows_.begin() - 1;
  const int64_t row = sample - first_rows_[window];
  struct Run {
    int64_t first, length, pieces;
  };
  std::vector<Run> runs;
  std::vector<int64_t> counts(length_ + 1);
  const auto fate_of = [&](int64_t document, int64_t /*start*/) {
    return static_cast<Fate>(fates_[document / fates_in_word] >> document % fates_in_word * 2 & 3);
  };
  for_each_piece(windows_[window], fate_of, [&](int64_t first, int64_t length, int64_t pieces) {
    runs.push_back({first, length, pieces});
    counts[length] += pieces;
  });
  // For each length, the row's pieces among all of that length. Packing gives a row pieces of one length only once.
  std::vector<int64_t> placed(length_ + 1);
  std::vector<Range> wanted(length_ + 1);
  pack_best_fit(counts, kernels::most_documents(length_), [&](const Placement& next) {
    const int64_t first = placed[next.length] + (row - next.rows.begin) * next.each;
    if (next.rows.begin <= row && row < next.rows.end) wanted[next.length] = {first, first + next.each};
    placed[next.length] += next.rows.size() * next.each;
  });
  std::ranges::fill(placed, 0);
  std::vector<Range> found;
  for (const auto& [first, length, pieces] : runs) {
    const int64_t before = std::exchange(placed[length], placed[length] + pieces);
    const Range own = intersect(wanted[length], {before, before + pieces});
    for (int64_t piece = own.begin - before; piece < own.end - before; ++piece)
      found.push_back({first + piece * length, first + (piece + 1) * length + 1});
  }
  return found;
}

std::string PackedRows::summary() const {
  std::string text = fmt::format("{} packed rows of {} documents", samples(), totals_[documents]);
  if (totals_[lost_tokens] == 0) return text;
  return fmt::format(
      "{}; {} truncated to data.sequence_length + 1 = {} tokens{}, which leaves out {} tokens ({:.3g}%)", text,
      totals_[truncated], length_ + 1,
      totals_[dropped] > 0 ? fmt::format(", and {} dropped whose prompt fills those", totals_[dropped]) : "",
      totals_[lost_tokens], 100 * static_cast<double>(totals_[lost_tokens]) / static_cast<double>(stream_.size()));
}

std::string PackedRows::describe_padding() const {
  const double filled = static_cast<double>(totals_[inputs]) / static_cast<double>(samples() * length_);
  return fmt::format("{:.1f}% of the samples is padding", 100 * (1 - filled));
}

}  // namespace tessera
