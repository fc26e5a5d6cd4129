#pragma once

#include <filesystem>
#include <memory>

#include "tessera/data/sample_data.hpp"
#include "tessera/setup/run_setup.hpp"

// The data that a command reads. Functions that take a Job are collective.
namespace tessera {

struct ChannelRecord;

// An error for each channel of a network's outputs, and some pictures of them, over all samples that it is shown.
class OutputMetric {
 public:
  virtual ~OutputMetric() = default;

  virtual void add(const Batch& batch, const Outputs& outputs) = 0;
  // Only rank 0 gets the figures. The next `add` starts afresh.
  virtual ChannelRecord finish(const Job& job) = 0;
};

struct RunData {
  std::unique_ptr<DataSource> train, validation;  // Null where the command or the deck has none.
  // Their samples, by the entries of their lists. The first is filled in only for data.weights.
  std::vector<DataEntry> train_entries, validation_entries;
  // The item at which each entry of data.train starts, if data.weights or data.validation_fraction goes by them.
  std::vector<int64_t> entry_starts;
  // A network's. It comes with the weights, from the checkpoint or model.init_from; only what they lack is measured.
  Normalization normalization;
  ModelFiles model_files;                // A language model's, for its checkpoints.
  bool has_documents = false;            // Whether the packing of the training tokens goes by documents.
  std::unique_ptr<OutputMetric> errors;  // Of the validation data, where the targets are values.
  std::vector<SampleData::InputChannel> input_channels;  // Of the data for a prediction.
};

// Where train.epochs is given, for so many training samples. `offset` is SampleOrder's.
int64_t last_step_of(const TrainSettings& train, int64_t samples, int64_t offset = 0);
// Of data.train as a new run reads it, from the files' headers.
int64_t count_training_samples(RunSetup setup, const Job& job);

}  // namespace tessera
