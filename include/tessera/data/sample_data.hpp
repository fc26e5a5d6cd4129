#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tessera/core/units.hpp"
#include "tessera/data/data_source.hpp"
#include "tessera/data/file_survey.hpp"
#include "tessera/data/normalization.hpp"
#include "tessera/deck/settings.hpp"

namespace tessera {

class Job;

// Which HDF5 files and datasets hold a network's samples.
struct SampleRequest {
  std::string key;  // The deck key or the option that holds the patterns, for messages.
  std::vector<std::string> patterns;
  std::vector<std::string> inputs, targets;  // No targets, for `predict`.
  ChannelAxis channel_axis{};
  LossKind loss{};
  int64_t memory_bytes = 256 * MiB;  // Data up to this size is kept; larger data is read half as much at a time.
  bool decode = true;                // Without it, the stored numbers are read, whatever their attributes say.
  SampleAxes axes;
  bool marks_missing = false;  // Then the feed "missing_inputs" has a 1 for each input that was missing.
  // For a rollout, which reads no targets: those that the network predicts. Where the files have data.loss_weights, the
  // feed "masked_outputs" then has a 1 for each weight of 0 in the last input frame, in one channel or in all of them.
  std::vector<std::string> fed_back;

  bool reads_weights() const { return !axes.loss_weights.empty() && !(targets.empty() && fed_back.empty()); }
};

// Of one sample, as Network has them.
struct SampleShapes {
  Shape input, target;
  bool operator==(const SampleShapes&) const = default;
};

// One dataset of the samples, over all files.
struct FieldSummary {
  std::string name;
  bool target = false;
  int64_t channels = 0;
  std::string packed_in;  // A file whose stored numbers are not its values, if there is one.
  // Where in every file a value is its stored number times a positive `deviation`, plus `mean`.
  std::optional<ChannelScale> unpacking;
  bool timed = false;  // Then `channels` are those of one frame.
};
ChannelSources sources_of(std::span<const FieldSummary> fields, std::string channel_axis, const SampleAxes& axes = {});

// From the first file's headers alone.
SampleShapes read_sample_shapes(const SampleRequest& request);

// The samples of HDF5 files laid end to end.
class SampleData : public DataSource {
 public:
  // Checks every file's headers, and refuses shapes other than the network's. `classes` is a classifier's.
  SampleData(const SampleRequest& request, const SampleShapes& shapes, int64_t classes, const FileSurvey& survey = {});
  // The request must outlive it.
  static FileSurveyor surveyor(const SampleRequest& request);
  ~SampleData() override;

  // The inputs in the order of their channels, and then the targets.
  std::vector<FieldSummary> fields() const;

  // Whether the inputs' attributes may mark values as missing.
  bool inputs_can_miss() const;
  // For each input channel, its dataset's name and channel, and its frame, or -1 if it is the same at all times.
  struct InputChannel {
    std::string dataset;
    int64_t channel = 0, frame = -1;
  };
  std::vector<InputChannel> input_channels() const;

  // Collective: reads all samples once, shared out over the ranks, unless `which` is none. The result does not depend
  // on their number. Class numbers are never normalised.
  Normalization measure(Normalize which, const Job& job) const;
  // Before the first batch. The fingerprint stays as it is.
  void normalize_with(Normalization normalization);

  int64_t samples() const override;
  std::string fingerprint() const override;
  std::vector<DataFile> files() const override;
  uint64_t hash(Range items) const override;
  std::string summary() const override;
  Trajectories trajectories() const override;
  // "inputs" are normalised, with channels first. A classifier's "targets" are class numbers. In a regression,
  // "target_values" are like the inputs, with NaN for a missing one, "target_weights" are any weights, and "targets"
  // has a 0 for each row that holds a sample. Normalisation makes a channel 0 if it was constant in training, so
  // "target_departures" has those channels' distances from their constants.
  Batch padding(int64_t rows) const override;
  std::optional<Batch> padding_of_part(int64_t rows, const SamplePart& part) const override;
  void fill(std::span<const BatchSlot> slots, const std::stop_token& stop) const override;
  int64_t samples_read_together() const override;
  ShuffleRuns shuffle_runs() const override;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tessera
