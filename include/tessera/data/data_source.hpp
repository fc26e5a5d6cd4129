#pragma once

#include <cstdint>
#include <filesystem>
#include <set>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "tessera/core/arithmetic.hpp"

namespace tessera {

// One data rank's share of a global batch, in R rows. What a kind of data does not use is empty.
struct Batch {
  std::vector<int32_t> tokens;  // [R,S]; 0 in padding.
  // `unscored` where masked, and in padding. Tokens: [R,S]. A classifier: [R, target shape], class numbers.
  // With mse, or with no targets at all: [R], 0 for a sample.
  std::vector<int32_t> targets;
  std::vector<int32_t> order;      // [R,S]; within each run of sorted_samples rows, its indices stably sorted by token.
  std::vector<int32_t> positions;  // [R]; each sample's place in the global batch, 0 in padding.
  int64_t scored = 0;              // This rank's scored tokens, class numbers or, with mse, elements.
  std::vector<float> inputs;       // A network's: [R, input shape], normalised, channels first; 0 in padding.
  std::vector<float> target_values;  // With mse: [R, target shape], likewise.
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

// Numbered samples, read in place. Threads may share one.
class DataSource {
 public:
  virtual ~DataSource() = default;

  virtual int64_t samples() const = 0;
  // Changes with the samples, not with the files' names, places or formats. It costs a bounded number of reads.
  virtual std::string fingerprint() const = 0;
  virtual std::vector<DataFile> files() const = 0;
  // Of these items, however the files cut or store them. It costs a bounded number of reads. Checkpoints store it, so
  // it can never change.
  virtual uint64_t hash(Range items) const = 0;
  // For the log, such as "1.2M tokens in 4687 samples".
  virtual std::string summary() const = 0;

  // The rest serves BatchReader, which sees to `order` and `positions`.
  virtual Batch padding(int64_t rows) const = 0;
  // `slots` are sorted by sample. Adds to each batch's `scored`. Once stopped, it may leave slots unfilled.
  virtual void fill(std::span<const BatchSlot> slots, const std::stop_token& stop) const = 0;
  // Up to how many samples it pays to ask for at once.
  virtual int64_t samples_read_together() const { return 1; }
};

}  // namespace tessera
