#include "tessera/data/batches.hpp"

#include <algorithm>
#include <map>
#include <random>

#include "catch.hpp"
#include "temporary_folder.hpp"
#include "tessera/core/random.hpp"
#include "token_samples.hpp"

namespace tessera::test {
namespace {

using Samples = std::vector<int64_t>;

Samples shuffled(int64_t first, int64_t count, int64_t samples, uint64_t seed) {
  Samples found;
  for (int64_t i = 0; i < count; ++i) found.push_back(sample_at(first + i, samples, {true, true, seed}).value_or(-1));
  return found;
}

}  // namespace

// The expected values come from a separate implementation, in Python. Restarts rely on them never changing.
TEST_CASE("the shuffle is pinned", "[data]") {
  CHECK(shuffled(0, 20, 10, 1) == Samples{7, 9, 1, 6, 0, 8, 5, 3, 2, 4, 5, 8, 3, 6, 9, 7, 0, 2, 4, 1});
  CHECK(shuffled(0, 2, 1000003, UINT64_MAX) == Samples{786070, 292893});
  CHECK(shuffled(1000003, 1, 1000003, UINT64_MAX) == Samples{69921});
  CHECK(shuffled((int64_t{1} << 41) + 5, 1, (int64_t{1} << 40) + 1, 7) == Samples{112544551741});
}

TEST_CASE("each epoch holds every sample once", "[data]") {
  for (const int64_t samples : {1, 2, 3, 255, 256, 257, 1025, 4096}) {
    Samples epoch = shuffled(2 * samples, samples, samples, 5);
    std::ranges::sort(epoch);
    CHECK(epoch == counting<int64_t>(samples));
  }
}

TEST_CASE("all orders of a few samples are equally likely", "[data]") {
  std::map<Samples, int> counts;
  for (int64_t epoch = 0; epoch < 1200; ++epoch) ++counts[shuffled(4 * epoch, 4, 4, 1)];
  double chi_squared = 0;
  for (const auto& [order, count] : counts) chi_squared += (count - 50.0) * (count - 50.0) / 50;
  CHECK(counts.size() == 24);
  CHECK(chi_squared < 49.7);  // Exceeded once in 1000 with 23 degrees of freedom.
}

TEST_CASE("a rank's share is padded with rows that are not scored", "[data]") {
  const TemporaryFolder folder;
  const TokenData data = open_tokens({folder.write("a", bytes_of(counting<uint16_t>(19)))}, DataFormat::uint16, 2);
  const BatchLayout layout{.batch_size = 7, .ranks = 2, .rank = 1, .microbatches = 2, .microbatch_size = 2};
  const Batch batch = BatchReader(data, layout, {.repeat = true}).read(1);  // Positions 11 to 13 of 9 samples.
  CHECK(batch.feed<int32_t>("tokens") == Tokens{4, 5, 6, 7, 8, 9, 0, 0});
  CHECK(batch.feed<int32_t>("targets") == Tokens{5, 6, 7, 8, 9, 10, -1, -1});
  CHECK(batch.feed<int32_t>("sample_index") == Tokens{4, 5, 6, 0});
  CHECK(batch.scored == 6);
  CHECK(BatchReader(data, layout, {}).read(1).scored == 0);
  CHECK(BatchReader(data, {7, 1, 0, 1, 7}, {}).read(1).scored == 4);
}

TEST_CASE("derived feeds are added to a batch that has its samples", "[data]") {
  const TemporaryFolder folder;
  const TokenData data = open_tokens({folder.write("a", bytes_of(counting<uint16_t>(9)))}, DataFormat::uint16, 2);
  BatchReader reader(data, {2, 1, 0, 1, 2, 0, [](Batch& batch) { batch.feeds["copy"] = batch.feeds.at("tokens"); }},
                     {});
  CHECK(reader.read(0).feed<int32_t>("copy") == Tokens{0, 1, 2, 3});
  CHECK(reader.read(1).feed<int32_t>("copy") == Tokens{4, 5, 6, 7});
}

TEST_CASE("the global batch does not depend on the ranks or on what was read before", "[data]") {
  const TemporaryFolder folder;
  const TokenData data = open_tokens({folder.write("a", bytes_of(counting<uint16_t>(12)))}, DataFormat::uint16, 1);
  for (const int ranks : {1, 2, 3, 9}) {
    std::vector<BatchReader> readers;
    readers.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank)
      readers.emplace_back(data, BatchLayout{7, ranks, rank, 4, 2}, SampleOrder{true, true, 3});
    for (const int64_t index : {0, 1, 2, 2, 7, 0}) {
      Samples found(7, -1);
      for (BatchReader& reader : readers) {
        const Batch batch = reader.read(index);
        for (int64_t row = 0; row < batch.scored; ++row)
          found[batch.feed<int32_t>("sample_index")[row]] = batch.feed<int32_t>("tokens")[row];
      }
      CHECK(found == shuffled(7 * index, 7, 11, 3));
    }
  }
}

TEST_CASE("skipped steps draw from a second order, and move no other step", "[data]") {
  const TemporaryFolder folder;
  const TokenData data = open_tokens({folder.write("a", bytes_of(counting<uint16_t>(101)))}, DataFormat::uint16, 1);
  for (const bool shuffle : {false, true}) {
    BatchReader usual(data, {7, 1, 0, 1, 7}, {true, shuffle, 3});
    BatchReader skipping(data, {7, 1, 0, 1, 7}, {true, shuffle, 3, {{2, 4}}});
    for (const int64_t index : {0, 3})
      CHECK(skipping.read(index).feed<int32_t>("tokens") == usual.read(index).feed<int32_t>("tokens"));
    for (const int64_t index : {1, 2}) {
      const Samples expected = shuffled(7 * index, 7, 100, random_key(3, "skipped steps"));
      CHECK(std::ranges::equal(skipping.read(index).feed<int32_t>("tokens"), expected));
    }
  }
}

TEST_CASE("bad data is refused only when its own batch is asked for", "[data]") {
  const TemporaryFolder folder;
  const TokenData data = open_tokens({folder.write("a.txt", "aaaazaaaaa")}, DataFormat::text, 3, 'z');
  BatchReader reader(data, {1, 1, 0, 1, 1}, {});
  CHECK(reader.read(0).scored == 3);
  CHECK(reader.read(0).scored == 3);
  CHECK_ERROR(bad_input, reader.read(1), "offset 4 is 122");
  CHECK_ERROR(bad_input, reader.read(1), "offset 4 is 122");
  CHECK(reader.read(2).scored == 3);
}

}  // namespace tessera::test
