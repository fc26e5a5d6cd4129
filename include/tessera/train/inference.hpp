#pragma once

#include <filesystem>
#include <vector>

#include "tessera/execute/engine.hpp"

// What a job does with weights that it does not train. Both are collective.
namespace tessera {

struct Assessment : Scores {
  int64_t samples = 0;
  std::vector<double> rmse;  // With mse: for each channel, in the targets' own units.
};

// Over all of data.validation.
Assessment assess(const RunSetup& setup, const Job& job);

// Writes a network's outputs for the samples of `input`, a batch at a time, and returns their number.
int64_t predict(const RunSetup& setup, const std::filesystem::path& input, const std::filesystem::path& output,
                const Job& job);

}  // namespace tessera
