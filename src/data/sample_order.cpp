#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "tessera/core/error.hpp"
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

int64_t shuffled(int64_t position, int64_t samples, uint64_t key) {
  const auto last = static_cast<uint64_t>(samples - 1);
  const int half_bits = std::max(least_half_bits, static_cast<int>(std::bit_width(last) + 1) / 2);
  // The network permutes a power of four. Following its cycle until it comes back in range permutes the samples.
  uint64_t sample = position % samples;
  do {
    sample = feistel(sample, half_bits, key, position / samples);
  } while (sample > last);
  return static_cast<int64_t>(sample);
}

// The samples that make no whole run lie in the last window.
int64_t shuffled(int64_t position, int64_t samples, uint64_t key, ShuffleRuns runs) {
  if (runs.length == 1) return shuffled(position, samples, key);
  const int64_t epoch = position / samples, window = runs.length * runs.in_window;
  const int64_t first = position % samples / window * window, whole_runs = samples / runs.length;
  const RandomWords bits = random_words(key, first, epoch);
  const uint64_t window_key = uint64_t{bits.word[0]} << 32 | bits.word[1];
  const int64_t place = first + shuffled(position % samples - first, std::min(window, samples - first), window_key);
  if (place / runs.length >= whole_runs) return place;
  return shuffled(epoch * whole_runs + place / runs.length, whole_runs, key) * runs.length + place % runs.length;
}

// Each part takes its share of the positions that the earlier parts leave, as evenly spread as whole numbers allow.
// Returns the part, and how many positions it has had before this one.
std::pair<size_t, int64_t> place_in_mixture(int64_t position, std::span<const SampleOrder::Part> parts) {
  const double largest = std::ranges::max(parts, {}, &SampleOrder::Part::weight).weight;
  const auto units = [&](const SampleOrder::Part& part) { return std::llround(part.weight / largest * 0x1p40); };
  int64_t rest = 0;
  for (const SampleOrder::Part& part : parts) rest += units(part);
  for (size_t index = 0; rest > 0; rest -= units(parts[index++])) {
    const auto taken = [&](int64_t count) {
      return static_cast<int64_t>((__int128_t{count} * units(parts[index]) + rest / 2) / rest);
    };
    if (taken(position + 1) > taken(position)) return {index, taken(position)};
    position -= taken(position);
  }
  fail("no part of the mixture has a weight");
}

}  // namespace

std::optional<int64_t> sample_at(int64_t position, int64_t samples, const SampleOrder& order) {
  if (position >= std::min(samples, order.end) && !order.repeat) return std::nullopt;
  if (order.mixture.empty())
    return order.shuffle ? shuffled(position, samples, random_key(order.seed, "sample order"), order.runs)
                         : position % samples;
  const auto [part, count] = place_in_mixture(position, order.mixture);
  const Range own = order.mixture[part].samples;
  if (!order.shuffle) return own.begin + count % own.size();
  return own.begin +
         shuffled(count, own.size(), random_key(order.seed, "sample order " + std::to_string(part)), order.runs);
}

}  // namespace tessera
