#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <cmath>

#include "tessera/core/random.hpp"
#include "tessera/data/held_out.hpp"

namespace tessera {
namespace {

// Whole trajectories. Where there are too few for that, validation gets the entry's end, and training stops before the
// first frame of that.
std::vector<Range> ranges_in_time(Range samples, const Trajectories& all, DataSplit split) {
  const auto first = std::ranges::lower_bound(all.starts, samples.begin);
  std::vector<int64_t> starts(first, std::ranges::lower_bound(all.starts, samples.end));
  const int64_t count = std::ssize(starts), held = std::llround(split.fraction * static_cast<double>(count));
  starts.push_back(samples.end);
  if (held > 0 && held < count) {
    std::vector<Range> ranges = split.ranges_of({0, count});
    for (Range& range : ranges) range = {starts[range.begin], starts[range.end]};
    return ranges;
  }
  const int64_t cut = samples.end - std::llround(split.fraction * static_cast<double>(samples.size()));
  const int64_t end =
      cut == samples.end ? cut : std::max(cut - all.overlap, *std::prev(std::ranges::upper_bound(starts, cut)));
  const Range own = split.validation ? Range{cut, samples.end} : Range{samples.begin, end};
  return own.empty() ? std::vector<Range>() : std::vector{own};
}

class SplitSamples : public DataSource {
 public:
  SplitSamples(std::shared_ptr<const DataSource> whole, std::span<const DataEntry> entries, DataSplit split)
      : whole_(std::move(whole)), split_(split) {
    const Trajectories trajectories = whole_->trajectories();
    const auto side_of = [&](Range samples, DataSplit side) {
      return trajectories.starts.empty() ? side.ranges_of(samples) : ranges_in_time(samples, trajectories, side);
    };
    for (const DataEntry& entry : entries) {
      entry_starts_.push_back(entry.samples.begin);
      for (const Range range : side_of(entry.samples, {split.fraction, true})) held_out_ += range.size();
      for (const Range range : side_of(entry.samples, split)) {
        ranges_.push_back(range);
        starts_.push_back(starts_.back() + range.size());
      }
    }
  }

  int64_t samples() const override { return starts_.back(); }
  std::string fingerprint() const override { return whole_->fingerprint() + split_.fingerprint(entry_starts_); }
  std::vector<DataFile> files() const override { return whole_->files(); }
  uint64_t hash(Range items) const override { return whole_->hash(items); }
  std::string summary() const override {
    return fmt::format("{}, of which {} are held out", whole_->summary(), held_out_);
  }
  int64_t first_sample_from(int64_t item) const override {
    int64_t before = 0;
    for (const Range range : ranges_) before += intersect(range, {0, item}).size();
    return before;
  }

  Batch padding(int64_t rows) const override { return whole_->padding(rows); }
  std::optional<Batch> padding_of_part(int64_t rows, const SamplePart& part) const override {
    return whole_->padding_of_part(rows, part);
  }
  void fill(std::span<const BatchSlot> slots, const std::stop_token& stop) const override {
    std::vector<BatchSlot> moved(slots.begin(), slots.end());
    for (BatchSlot& slot : moved) {
      const auto index = std::ranges::upper_bound(starts_, slot.sample) - starts_.begin() - 1;
      slot.sample += ranges_[index].begin - starts_[index];
    }
    whole_->fill(moved, stop);
  }
  int64_t samples_read_together() const override { return whole_->samples_read_together(); }
  ShuffleRuns shuffle_runs() const override { return whole_->shuffle_runs(); }

 private:
  std::shared_ptr<const DataSource> whole_;
  DataSplit split_;
  int64_t held_out_ = 0;
  std::vector<int64_t> entry_starts_;
  std::vector<Range> ranges_;
  std::vector<int64_t> starts_ = {0};  // Of each range among these samples, and then their number.
};

}  // namespace

// A restarted run splits its data again, so this can never change.
std::vector<Range> DataSplit::ranges_of(Range units, int64_t shortest) const {
  constexpr int64_t most_stretches = 64;
  const int64_t held = std::llround(fraction * static_cast<double>(units.size()));
  const int64_t stretches = std::min({held, std::max<int64_t>(held / shortest, 1), most_stretches});
  std::vector<Range> ranges;
  const auto add = [&](Range range) {
    if (!range.empty()) ranges.push_back(range);
  };
  int64_t next = units.begin;
  for (int64_t index = 0; index < stretches; ++index) {
    const Range part = share(units.size(), stretches, index);
    const int64_t size = share(held, stretches, index).size();
    // At random within its part, since evenly spaced samples of data that cycles through its classes would be alike.
    const RandomWords bits = random_words(0, index, 0);
    const uint64_t draw = uint64_t{bits.word[0]} << 32 | bits.word[1];
    const int64_t first = units.begin + part.begin + static_cast<int64_t>(draw % (part.size() - size + 1));
    add(validation ? Range{first, first + size} : Range{next, first});
    next = first + size;
  }
  if (!validation) add({next, units.end});
  return ranges;
}

std::string DataSplit::fingerprint(std::span<const int64_t> boundaries) const {
  return validation ? fmt::format("-{}-{:x}", fraction, XXH64(boundaries.data(), boundaries.size_bytes(), 0)) : "";
}

std::unique_ptr<DataSource> split_samples(std::shared_ptr<const DataSource> whole, std::span<const DataEntry> entries,
                                          DataSplit split) {
  return std::make_unique<SplitSamples>(std::move(whole), entries, split);
}

}  // namespace tessera
