#include <algorithm>
#include <numeric>
#include <random>
#include <set>

#include "catch.hpp"
#include "data/tokens/best_fit.hpp"
#include "tessera/data/batches.hpp"
#include "tessera/data/held_out.hpp"

namespace tessera::test {
namespace {

using Rows = std::vector<std::vector<int64_t>>;

// One piece at a time. It returns each row's room, sorted, since rows with equal room are interchangeable.
std::vector<int64_t> plain_best_fit(const std::vector<int64_t>& counts) {
  std::multiset<int64_t> rooms;
  for (int64_t length = std::ssize(counts) - 1; length > 0; --length) {
    for (int64_t piece = 0; piece < counts[length]; ++piece) {
      const auto tightest = rooms.lower_bound(length);
      rooms.insert((tightest == rooms.end() ? std::ssize(counts) - 1 : rooms.extract(tightest).value()) - length);
    }
  }
  return {rooms.begin(), rooms.end()};
}

Rows packed(const std::vector<int64_t>& counts, int64_t most_pieces) {
  Rows rows(pack_best_fit(counts, most_pieces));
  pack_best_fit(counts, most_pieces, [&](const Placement& next) {
    for (int64_t row = next.rows.begin; row < next.rows.end; ++row) {
      CHECK(std::ranges::count(rows.at(row), next.length) == 0);  // PackedRows relies on it.
      rows[row].insert(rows[row].end(), next.each, next.length);
    }
  });
  return rows;
}

}  // namespace

TEST_CASE("Packing rows together is best-fit decreasing, and keeps to the most pieces", "[data]") {
  std::mt19937 random(1);
  for (int trial = 0; trial < 60; ++trial) {
    const auto row_length = static_cast<int64_t>(1 + random() % 150);
    std::vector<int64_t> counts(row_length + 1);
    for (int piece = 0; piece < 5 * trial; ++piece) ++counts[1 + random() % (1 + random() % row_length)];
    for (const int64_t most : {int64_t{3}, row_length}) {
      std::vector<int64_t> rooms, placed(counts.size());
      for (const std::vector<int64_t>& row : packed(counts, most)) {
        rooms.push_back(row_length - std::reduce(row.begin(), row.end()));
        for (const int64_t length : row) ++placed[length];
        REQUIRE((!row.empty() && std::ssize(row) <= most && rooms.back() >= 0));
      }
      std::ranges::sort(rooms);
      CHECK(placed == counts);
      if (most == row_length) CHECK(rooms == plain_best_fit(counts));
    }
  }
}

TEST_CASE("A mixture keeps to its weights at every position, and each part goes through epochs of its own", "[data]") {
  const SampleOrder order{.repeat = true,
                          .shuffle = true,
                          .seed = 3,
                          .mixture = {{{0, 7}, 5}, {{7, 9}, 0}, {{9, 109}, 3}, {{109, 112}, 2}}};
  std::vector<std::vector<int64_t>> drawn(4);
  for (int64_t position = 0; position < 1000; ++position) {
    const int64_t sample = sample_at(position, 112, order).value_or(-1);
    drawn[sample < 7 ? 0 : sample < 9 ? 1 : sample < 109 ? 2 : 3].push_back(sample);
    for (size_t part = 0; part < 4; ++part) {
      const double share = order.mixture[part].weight / 10 * static_cast<double>(position + 1);
      REQUIRE(std::abs(static_cast<double>(drawn[part].size()) - share) <= 1);
    }
  }
  CHECK(drawn[1].empty());
  CHECK(std::set(drawn[0].begin() + 7, drawn[0].begin() + 14).size() == 7);
  CHECK(std::set(drawn[2].begin() + 100, drawn[2].begin() + 200).size() == 100);
  CHECK(!std::ranges::equal(std::span(drawn[2]).first(100), std::span(drawn[2]).subspan(100, 100)));
}

TEST_CASE("The two sides of a split cover their units once, and the held-out side is spread over them", "[data]") {
  for (const int64_t units : {1, 10, 203, 100000}) {
    for (const double fraction : {0.0, 0.05, 0.5, 0.99}) {
      CAPTURE(units, fraction);
      std::vector<Range> all = DataSplit{fraction, true}.ranges_of({5, 5 + units});
      const int64_t held =
          std::transform_reduce(all.begin(), all.end(), int64_t{0}, std::plus(), std::mem_fn(&Range::size));
      CHECK(held == std::llround(fraction * static_cast<double>(units)));
      CHECK(std::ssize(all) == std::min<int64_t>(held, 64));
      std::ranges::copy(DataSplit{fraction, false}.ranges_of({5, 5 + units}), std::back_inserter(all));
      std::ranges::sort(all, {}, &Range::begin);
      int64_t next = 5;
      for (const Range range : all) REQUIRE(std::exchange(next, range.end) == range.begin);
      CHECK(next == 5 + units);
    }
  }
}

}  // namespace tessera::test
