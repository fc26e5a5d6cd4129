#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "tessera/core/error.hpp"

namespace tessera::cli {

struct Option {
  const char* name;
  const char* value;  // Its placeholder in the help, or null for a switch.
  const char* meaning;
  bool required = false;
};

inline constexpr Option json_option = {"json", nullptr, "Print one JSON document"};

struct Arguments {
  std::vector<std::string> positional;
  std::vector<std::string> overrides;
  std::map<std::string, std::string> options;  // A switch that is given maps to "".
};

struct Command {
  const char* name;
  const char* summary;
  std::vector<const char*> positional;  // All are required. A last one that ends in "..." may be repeated.
  bool takes_overrides = false;
  std::vector<Option> options;
  // Runs on every rank of the job. Other commands run on rank 0 alone.
  bool parallel = false;
  ExitStatus (*run)(const Arguments&) = nullptr;
  // For what cannot wait while MPI starts, which takes minutes in a large job.
  void (*before_mpi)() = nullptr;
};

// Each command's file defines one of these, which adds the command to the executable.
struct Registration {
  explicit Registration(Command command);
};

const std::map<std::string, Command>& commands();

// The options hold "help" if that was asked for, and then nothing else is checked.
Arguments parse_arguments(const Command& command, std::span<const std::string> words);
// Keywords ignore letter case, as in a deck.
std::string keyword(const std::string& word);
std::string help(const Command& command);
std::string overview();

}  // namespace tessera::cli
