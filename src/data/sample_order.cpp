#include <algorithm>
#include <bit>
#include <utility>

#include "tessera/core/random.hpp"
#include "tessera/data/batches.hpp"

// A restarted run recomputes its order from the seed alone, so nothing in this file can ever change its result.
namespace tessera {
namespace {

constexpr uint64_t rounds = 8;
// A Feistel network on fewer bits favours some permutations.
constexpr int least_half_bits = 4;

uint64_t feistel(uint64_t value, int half_bits, uint64_t key, uint64_t epoch) {
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  uint64_t left = value >> half_bits;
  uint64_t right = value & mask;
  for (uint64_t round = 0; round < rounds; ++round) {
    left = std::exchange(right, left ^ (random_words(key, (round << 32) | right, epoch).word[0] & mask));
  }
  return (left << half_bits) | right;
}

}  // namespace

std::optional<int64_t> sample_at(int64_t position, int64_t samples, const SampleOrder& order) {
  if (position >= samples && !order.repeat) return std::nullopt;
  if (!order.shuffle) return position % samples;
  const auto last = static_cast<uint64_t>(samples - 1);
  const int half_bits = std::max(least_half_bits, static_cast<int>(std::bit_width(last) + 1) / 2);
  const uint64_t key = random_key(order.seed, "sample order");
  // The network permutes a power of four. Following its cycle until it comes back in range permutes the samples.
  uint64_t sample = position % samples;
  do {
    sample = feistel(sample, half_bits, key, position / samples);
  } while (sample > last);
  return static_cast<int64_t>(sample);
}

}  // namespace tessera
