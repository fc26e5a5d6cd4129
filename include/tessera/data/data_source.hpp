#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <stop_token>
#include <string>
#include <variant>
#include <vector>

#include "tessera/core/arithmetic.hpp"
#include "tessera/core/shape.hpp"
#include "tessera/data/sample_part.hpp"

namespace tessera {

// One data rank's share of a global batch: an array for each feed, by its name, with a row for each sample.
struct Batch {
  std::map<std::string, std::variant<std::vector<int32_t>, std::vector<float>>> feeds;
  int64_t scored = 0;    // This rank's scored tokens, pairs, class numbers, elements or, with relative_l2, samples.
  double weight = 0;     // The sum of their weights, with data.loss_weights.
  int64_t tokens = 0;    // Its input tokens, without padding.
  int64_t attended = 0;  // The pairs of them in which one sees the other, or itself.
  bool lacks_targets = false;      // It is for a prediction, and has none of the feeds that only the loss reads.
  std::optional<SamplePart> part;  // Its samples' grids are only this part.

  template <class Element>
  std::vector<Element>& feed(const std::string& name) {
    return std::get<std::vector<Element>>(feeds.at(name));
  }
  template <class Element>
  const std::vector<Element>& feed(const std::string& name) const {
    return std::get<std::vector<Element>>(feeds.at(name));
  }
};

// A network's outputs for the samples of one microbatch, channels first and without padding.
struct Outputs {
  Shape shape;               // Of one sample.
  int64_t first_sample = 0;  // In the data.
  int64_t first_row = 0;     // In the batch.
  std::vector<float> values;
  SamplePart part;  // Of each sample, that the values are.
};

// Where a sample goes.
struct BatchSlot {
  int64_t sample = 0;
  Batch* batch = nullptr;
  int64_t row = 0;
};

// One file of a list. Its items are tokens or a network's samples, counted over the files laid end to end.
struct DataFile {
  std::filesystem::path path;
  Range items;
  std::set<int64_t> seams;  // Where, within these, the sources of a virtual dataset meet.
};

// One entry of data.train or data.validation.
struct DataEntry {
  std::string name;
  Range samples;
};

struct Trajectories {
  std::vector<int64_t> starts;  // The first sample of each. Empty for samples that are independent.
  int64_t overlap = 0;          // How many of the following samples share a frame with one.
};

// A shuffle that keeps runs of consecutive samples near one another: it shuffles the runs, and then the samples within
// each window of runs. A run of 1 stands for a full shuffle.
struct ShuffleRuns {
  int64_t length = 1, in_window = 1;
};

// Numbered samples, read in place. Threads may share one.
class DataSource {
 public:
  virtual ~DataSource() = default;

  virtual int64_t samples() const = 0;
  // Changes with the samples, not with the files' names, places or formats. It costs a bounded number of reads.
  virtual std::string fingerprint() const = 0;
  virtual std::vector<DataFile> files() const = 0;
  // A hash of these items, however the files cut or store them. It costs a bounded number of reads. Checkpoints store
  // it, so it can never change.
  virtual uint64_t hash(Range items) const = 0;
  // For the log, such as "1.2M tokens in 4687 samples".
  virtual std::string summary() const = 0;
  // For the log, if there is anything to say: how much of the samples is padding.
  virtual std::string describe_padding() const { return {}; }
  // The first sample that starts at this item or after it.
  virtual int64_t first_sample_from(int64_t item) const { return item; }

  virtual Trajectories trajectories() const { return {}; }
  // The shuffle under which reading costs in proportion to the data.
  virtual ShuffleRuns shuffle_runs() const { return {}; }

  // Feeds that the job has computed, with a number for each sample. Samples past the end of one get 0.
  std::map<std::string, std::vector<float>> computed_feeds;

  // The rest serves BatchReader. This gives every feed of the source, with rows that are not scored.
  virtual Batch padding(int64_t rows) const = 0;
  // The same for a batch that `fill` reads only a part of each sample for. Nothing if it cannot.
  virtual std::optional<Batch> padding_of_part(int64_t /*rows*/, const SamplePart& /*part*/) const {
    return std::nullopt;
  }
  // `slots` are sorted by sample. Adds to each batch's `scored`. Once stopped, it may leave slots unfilled.
  virtual void fill(std::span<const BatchSlot> slots, const std::stop_token& stop) const = 0;
  // Up to how many samples it pays to ask for at once.
  virtual int64_t samples_read_together() const { return 1; }
};

}  // namespace tessera
