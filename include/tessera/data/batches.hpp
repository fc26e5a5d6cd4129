#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <optional>
#include <stop_token>
#include <vector>

#include "tessera/core/arithmetic.hpp"
#include "tessera/data/data_source.hpp"

namespace tessera {

// How one data rank holds its part of a global batch, in microbatches of one shape whose spare rows are padding that is
// not scored. The part is share(batch_size, ranks, rank), in order. With groups of samples, each microbatch instead
// takes the next whole groups that fit the rows of all ranks, and fills one rank after another.
struct BatchLayout {
  int64_t batch_size = 0;
  int ranks = 1, rank = 0;
  int64_t microbatches = 0, microbatch_size = 0;
  int64_t sample_group = 0;
  // Adds the feeds that follow from others. It runs in the background, with the reading.
  std::function<void(Batch&)> derive;
  // The i32 feeds in which padding repeats the global batch's first sample, so that it raises no maximum.
  std::vector<std::string> repeated_in_padding;
  std::optional<SamplePart> part;  // All that this rank needs of each sample.

  // The places in the global batch of a microbatch's first rows.
  Range samples_of(int64_t microbatch) const;
  // With groups: the samples that all ranks have room for in one microbatch.
  int64_t grouped_samples() const { return microbatch_size * ranks / sample_group * sample_group; }
};

struct SampleOrder {
  bool repeat = false;   // Epochs laid end to end. Otherwise positions past the last sample are padding.
  bool shuffle = false;  // A new permutation in each epoch.
  uint64_t seed = 0;
  std::vector<Range> skip_steps;  // A reader takes these batches, counted from 1, from a second shuffled order.
  int64_t offset = 0;             // Added to a reader's positions, for a run whose batch size has changed.
  int64_t end = INT64_MAX;        // Without `repeat`, positions from here on are padding too.

  // A range of the samples that is drawn at a rate of its own, in epochs of its own.
  struct Part {
    Range samples;
    double weight = 0;
  };
  std::vector<Part> mixture;  // With `repeat`. Empty for one epoch after another of all samples.
  ShuffleRuns runs;
};

// The sample at a position of the epochs laid end to end, in constant time and memory. Empty for padding.
std::optional<int64_t> sample_at(int64_t position, int64_t samples, const SampleOrder& order);

// Reads batches a group at a time, and starts on the following group in the background. A group is one batch, unless
// the data gains from more.
class BatchReader {
 public:
  BatchReader(const DataSource& data, const BatchLayout& layout, SampleOrder order);
  BatchReader(BatchReader&&) = default;
  ~BatchReader() { stop_.request_stop(); }

  // Batch `index`, from 0, takes positions offset + index * batch_size onwards. Bad data is refused here, when its
  // batch is asked for, and never because of a batch that was only read ahead.
  Batch read(int64_t index);

 private:
  std::deque<Batch> next_group(int64_t index);

  const DataSource& data_;
  BatchLayout layout_;
  SampleOrder order_;
  int64_t largest_group_, group_ = 1;
  int64_t next_index_ = -1;  // That of the first batch in `ready_`, which those in `ahead_` follow.
  std::deque<Batch> ready_;
  std::stop_source stop_;
  std::future<std::deque<Batch>> ahead_;
};

}  // namespace tessera
