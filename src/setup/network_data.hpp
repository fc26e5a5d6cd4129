#pragma once

#include "tessera/setup/run_data.hpp"

// A network's samples, in the channel order and on the scales that its weights were trained on.
namespace tessera {

struct NetworkSets {
  std::unique_ptr<SampleData> train, validation;
  Normalization normalization;
};

// These are collective. `inputs` is a file without targets, which takes the place of the validation data.
NetworkSets open_network_data(const RunSetup& setup, const std::optional<std::filesystem::path>& inputs, const Job& job,
                              bool marks_missing = false);
std::unique_ptr<SampleData> open_network_samples(const RunSetup& setup, const Job& job);
void complete_network_header(RunSetup& setup, const Job& job);

// Gives the architecture the grid of `inputs` or of the validation data, if that is another. Refuses if it cannot.
void move_to_grid_of_files(RunSetup& setup, const std::optional<std::filesystem::path>& inputs);
// From the headers of the first file that the command would read. Empty if the deck names none.
std::optional<SampleShapes> shapes_in_files(const RunSetup& setup, LossKind loss);

}  // namespace tessera
