#include "../command.hpp"
#include "tessera/deck/deck.hpp"
#include "tessera/models/layers.hpp"

namespace tessera::cli {
namespace {

ExitStatus print_directory(const Arguments& arguments) {
  const Deck deck = Deck::read(arguments.positional[0], arguments.overrides, layer_kinds());
  fmt::print("{}\n", deck.settings(false).run.directory.string());
  return ExitStatus::finished;
}

const Registration directory_command({.name = "directory",
                                      .summary = "Print the deck's run directory, for a job script.",
                                      .positional = {"DECK"},
                                      .takes_overrides = true,
                                      .run = print_directory});

}  // namespace
}  // namespace tessera::cli
