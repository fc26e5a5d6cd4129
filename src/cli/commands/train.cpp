#include <csignal>
#include <utility>

#include "../command.hpp"
#include "tessera/core/standard_streams.hpp"
#include "tessera/train/trainer.hpp"
#include "tessera/train/watchdog.hpp"

namespace tessera::cli {
namespace {

void prepare() {
  never_wait_for_readers();
  catch_stop_signals();
  std::signal(SIGPIPE, SIG_IGN);  // A run outlives the reader of its log.
  std::signal(SIGXFSZ, SIG_IGN);  // The write then fails, with a message that names the file.
  start_watchdog();
}

ExitStatus run_train(const Arguments& arguments) {
  const Job& job = Job::world();
  RunSetup setup = read_deck(arguments.positional[0], arguments.overrides, true, job);
  set_stall_timeout(setup.settings.run.stall_timeout);
  return train(std::move(setup), job);
}

const Registration train_command({.name = "train",
                                  .summary = "Start a run, or continue it from its newest sound checkpoint.",
                                  .positional = {"DECK"},
                                  .takes_overrides = true,
                                  .parallel = true,
                                  .run = run_train,
                                  .before_mpi = prepare});

}  // namespace
}  // namespace tessera::cli
