#pragma once

#include <filesystem>
#include <memory>

#include "tessera/io/sample_data.hpp"
#include "tessera/runtime/run_setup.hpp"

// The data that a command reads. Functions that take a Job are collective.
namespace tessera {

struct RunData {
  std::unique_ptr<DataSource> train, validation;  // Null where the command or the deck has none.
  // A network's. It comes with the weights, from the checkpoint or model.init_from; only what they lack is measured.
  Normalization normalization;
  ModelFiles model_files;  // A language model's, for its checkpoints.
};

// The training data only if the setup is for training.
RunData open_data(const RunSetup& setup, const Job& job);
// A network's inputs without targets, in place of the validation data.
RunData open_inputs(const RunSetup& setup, const std::filesystem::path& file, const Job& job);

// Where train.epochs is given, for so many training samples.
int64_t last_step_of(const TrainSettings& train, int64_t samples);
// Of data.train, from the files' headers.
int64_t count_training_samples(const RunSetup& setup, const Job& job);

// From the headers of the first file that the command would read. Empty if the deck names none.
std::optional<SampleShapes> shapes_in_files(const RunSetup& setup, LossKind loss);

}  // namespace tessera
