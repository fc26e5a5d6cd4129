#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tessera/data/data_source.hpp"
#include "tessera/deck/settings.hpp"

namespace tessera {

struct HeldOut {
  std::vector<std::string> kept;      // Patterns and files, in the order of the list.
  std::vector<std::string> left_out;  // Files.
  std::vector<std::string> entries;   // The list itself.
  std::vector<size_t> entry_of;       // For each that is kept.
};

// Takes the files of `others` out of what the glob patterns of `list` match, by whatever path or link they are named. A
// file that `list` names literally is kept, and so is a pattern that appears in both lists.
HeldOut hold_out(std::span<const std::string> list, std::span<const std::string> others, DataFormat format);

// How many files each entry has kept.
std::vector<int64_t> files_by_entry(const HeldOut& list, DataFormat format);
// The item at which each entry starts, for data that holds the files that the list has kept.
std::vector<int64_t> entry_starts(const DataSource& data, const HeldOut& list, DataFormat format);
// A file that is split twice would be trained on through one place of the list, and validated on through the other.
void require_distinct_files(const DataSource& data);
// The samples of each entry, for data that holds the files that the list has kept.
std::vector<DataEntry> entries_of(const DataSource& data, const HeldOut& list, DataFormat format);

// One of the two sides into which data.validation_fraction splits the training data.
struct DataSplit {
  double fraction = 0;
  bool validation = false;

  // The side's ranges of these units, ascending. The validation side is up to 64 stretches, spread over them all, and
  // each has at least `shortest` units if there is more than one. Nothing else has a say, so that runs can be compared.
  std::vector<Range> ranges_of(Range units, int64_t shortest = 1) const;
  // What the side adds to the whole data's fingerprint, given where its entries meet. The training side adds
  // nothing, since a restart compares the fraction and the entries themselves.
  std::string fingerprint(std::span<const int64_t> boundaries) const;
};

// That side of a network's samples. Each of `entries` is split on its own.
std::unique_ptr<DataSource> split_samples(std::shared_ptr<const DataSource> whole, std::span<const DataEntry> entries,
                                          DataSplit split);

}  // namespace tessera
