#include "tessera/memory/arena.hpp"

#include <algorithm>
#include <numeric>

#include "tessera/core/arithmetic.hpp"
#include "tessera/kernels/operand.hpp"

namespace tessera {
namespace {

// Ranges of bytes in ascending order, joined where they meet.
class Taken {
 public:
  bool empty() const { return ranges_.empty(); }

  void add(Range range) {
    const auto first = std::ranges::lower_bound(ranges_, range.begin, {}, &Range::end);
    const auto end = std::ranges::upper_bound(first, ranges_.end(), range.end, {}, &Range::begin);
    if (first == end) {
      ranges_.insert(first, range);
      return;
    }
    *first = {std::min(first->begin, range.begin), std::max((end - 1)->end, range.end)};
    ranges_.erase(first + 1, end);
  }

  int64_t first_gap(int64_t offset, int64_t bytes) const {
    auto next = std::ranges::upper_bound(ranges_, offset, {}, &Range::end);
    for (; next != ranges_.end() && next->begin - offset < bytes; ++next) offset = next->end;
    return offset;
  }

 private:
  std::vector<Range> ranges_;
};

// A segment tree over time, so that a search meets a few joined sets and not every buffer that is live.
class Occupancy {
 public:
  explicit Occupancy(int64_t points) : whole_{0, points}, nodes_(2 * points) {}

  // At the lowest offset that is free throughout.
  Range place(Range life, int64_t bytes) {
    in_the_way_.clear();
    to_mark_.clear();
    visit(0, whole_, life);
    int64_t offset = 0;
    for (size_t index = 0, agreed = 0; agreed < in_the_way_.size(); index = (index + 1) % in_the_way_.size()) {
      const int64_t gap = in_the_way_[index]->first_gap(offset, bytes);
      agreed = gap == offset ? agreed + 1 : 1;
      offset = gap;
    }
    const Range place = {offset, checked_add(offset, round_up(bytes, buffer_alignment))};
    for (Taken* taken : to_mark_) taken->add(place);
    return place;
  }

 private:
  struct Node {
    Taken always, ever;  // By the buffers that are filed here, and by those here or below.
  };

  void visit(int64_t index, Range span, Range life) {
    if (span.end <= life.begin || life.end <= span.begin) return;
    Node& node = nodes_[index];
    const bool covered = life.begin <= span.begin && span.end <= life.end;
    if (const Taken& taken = covered ? node.ever : node.always; !taken.empty()) in_the_way_.push_back(&taken);
    to_mark_.push_back(&node.ever);
    if (covered) return to_mark_.push_back(&node.always);
    const int64_t middle = std::midpoint(span.begin, span.end);
    visit(index + 1, {span.begin, middle}, life);
    visit(index + 2 * (middle - span.begin), {middle, span.end}, life);
  }

  Range whole_;
  std::vector<Node> nodes_;  // In preorder.
  std::vector<const Taken*> in_the_way_;
  std::vector<Taken*> to_mark_;
};

}  // namespace

Arrangement pack(std::span<const Lifetime> lifetimes) {
  std::vector<int> order(lifetimes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int index) { return lifetimes[index].bytes; });
  // Two lifetimes overlap exactly when one holds the other's start, so no other point matters.
  std::vector<int> starts(lifetimes.size());
  std::ranges::transform(lifetimes, starts.begin(), &Lifetime::first);
  std::ranges::sort(starts);
  starts.erase(std::ranges::unique(starts).begin(), starts.end());

  Arrangement packing{.offsets = std::vector<int64_t>(lifetimes.size())};
  Occupancy occupancy(std::ssize(starts));
  for (const int index : order) {
    const Lifetime& life = lifetimes[index];
    if (life.bytes == 0) break;
    const Range place = occupancy.place({std::ranges::lower_bound(starts, life.first) - starts.begin(),
                                         std::ranges::upper_bound(starts, life.last) - starts.begin()},
                                        life.bytes);
    packing.offsets[index] = place.begin;
    packing.bytes = std::max(packing.bytes, place.end);
  }
  return packing;
}

}  // namespace tessera
