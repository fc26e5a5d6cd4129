#pragma once

#include <filesystem>
#include <memory>

#include "tessera/data/sample_data.hpp"
#include "tessera/setup/run_setup.hpp"

// The data that a command reads. Functions that take a Job are collective.
namespace tessera {

struct RunData {
  std::unique_ptr<DataSource> train, validation;  // Null where the command or the deck has none.
  // A network's. It comes with the weights, from the checkpoint or model.init_from; only what they lack is measured.
  Normalization normalization;
  ModelFiles model_files;      // A language model's, for its checkpoints.
  bool has_documents = false;  // Whether the packing of the training tokens goes by documents.
};

// The training data only if the setup is for training. `train_packing` stands in for data.packing there.
RunData open_data(const RunSetup& setup, const Job& job, std::optional<Packing> train_packing = {});
// A network's inputs without targets, in place of the validation data.
RunData open_inputs(const RunSetup& setup, const std::filesystem::path& file, const Job& job);

// Where train.epochs is given, for so many training samples. `offset` is SampleOrder's.
int64_t last_step_of(const TrainSettings& train, int64_t samples, int64_t offset = 0);
// Of data.train as a new run reads it, from the files' headers.
int64_t count_training_samples(RunSetup setup, const Job& job);

// From the headers of the first file that the command would read. Empty if the deck names none.
std::optional<SampleShapes> shapes_in_files(const RunSetup& setup, LossKind loss);

}  // namespace tessera
