#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "tessera/checkpoint/checkpoint.hpp"

namespace tessera {

// What a command knows before it opens a device. Functions that take a Job are collective.
struct RunSetup {
  bool training = true;
  Deck deck;
  Settings settings;
  std::optional<std::filesystem::path> checkpoint;
  CheckpointHeader header;  // The checkpoint's, if there is one.
  Architecture architecture;
};

RunSetup read_deck(const std::filesystem::path& file, std::span<const std::string> overrides, bool training,
                   const Job& job);

// Settles the architecture, and warns of keys that have no effect on it. It opens a data file only for the shapes of a
// network that neither the deck, the checkpoint nor model.init_from gives.
void choose_start(RunSetup& setup, const std::optional<std::filesystem::path>& checkpoint, const Job& job);
// The same for a command that does not train. `named` is a path, `initial`, `best` or, by default, `last`. A network
// takes the grid of `inputs`, or without those that of data.validation, if its layers allow that.
void choose_weights(RunSetup& setup, const std::optional<std::string>& named, const Job& job,
                    const std::optional<std::filesystem::path>& inputs = {});

}  // namespace tessera
