#pragma once

#include <filesystem>
#include <vector>

#include "tessera/execute/engine.hpp"
#include "tessera/rundir/channel_record.hpp"
#include "tessera/setup/run_data.hpp"

// What a job does with weights without training them. All are collective.
namespace tessera {

struct Validation : Scores {
  // Where the list has several entries. One without a scored target has no loss.
  std::vector<std::optional<double>> entry_losses;
  std::optional<ChannelRecord> channels;  // A regression's, without its step. Only rank 0 has the figures.
};

// Over all of the validation data.
Validation validate(Engine& engine, const RunData& data, const Job& job);

struct Assessment : Validation {
  int64_t samples = 0;
  std::vector<std::string> entries;
};

// Over all of data.validation.
Assessment assess(const RunSetup& setup, const Job& job);

// Writes a network's outputs for the samples of `input`, a batch at a time, and returns their number. With
// `rollout_steps`, it feeds them back, and writes so many frames for each sample.
int64_t predict(const RunSetup& setup, const std::filesystem::path& input, const std::filesystem::path& output,
                std::optional<int> rollout_steps, const Job& job);

}  // namespace tessera
