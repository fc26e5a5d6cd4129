#include "best_fit.hpp"

#include <bit>
#include <optional>

namespace tessera {
namespace {

struct RowGroup {
  Range rows;
  int64_t room = 0, pieces = 0;
};

// The rows that have room left, by how much. Among equals, the last to arrive leaves first.
class OpenRows {
 public:
  explicit OpenRows(int64_t length) : tops_(length + 1, -1), rooms_(length / 64 + 1) {}

  void add(const RowGroup& group) {
    if (group.rows.empty() || group.room == 0) return;
    nodes_.push_back({group, tops_[group.room]});
    tops_[group.room] = static_cast<int32_t>(nodes_.size()) - 1;
    rooms_[group.room / 64] |= uint64_t{1} << group.room % 64;
  }

  std::optional<RowGroup> take_tightest(int64_t needed) {
    size_t word = needed / 64;
    uint64_t bits = rooms_[word] & ~uint64_t{0} << needed % 64;
    while (bits == 0 && ++word < rooms_.size()) bits = rooms_[word];
    if (bits == 0) return std::nullopt;
    const size_t room = word * 64 + std::countr_zero(bits);
    const Node& node = nodes_[tops_[room]];
    tops_[room] = node.below;
    if (node.below < 0) rooms_[word] &= ~(uint64_t{1} << room % 64);
    return node.group;
  }

 private:
  struct Node {
    RowGroup group;
    int32_t below;
  };

  std::vector<Node> nodes_;
  std::vector<int32_t> tops_;
  std::vector<uint64_t> rooms_;  // A bit for each room that some row has.
};

}  // namespace

int64_t pack_best_fit(std::span<const int64_t> counts, int64_t most_pieces,
                      const std::function<void(const Placement&)>& place) {
  const int64_t row_length = std::ssize(counts) - 1;
  OpenRows open(row_length);
  int64_t rows = 0;
  for (int64_t length = row_length; length > 0; --length) {
    for (int64_t left = counts[length]; left > 0;) {
      const std::optional<RowGroup> tightest = open.take_tightest(length);
      const RowGroup group = tightest.value_or(RowGroup{{rows, rows + left}, row_length});
      // A row that takes one piece is the tightest for the next too, until that no longer fits.
      const int64_t each = std::min({group.room / length, most_pieces - group.pieces, left});
      const Range filled = {group.rows.begin, std::min(group.rows.end, group.rows.begin + left / each)};
      if (place) place({filled, length, each});
      left -= filled.size() * each;
      if (tightest) {
        open.add({{filled.end, group.rows.end}, group.room, group.pieces});
      } else {
        rows = filled.end;
      }
      if (group.pieces + each < most_pieces) open.add({filled, group.room - each * length, group.pieces + each});
    }
  }
  return rows;
}

}  // namespace tessera
