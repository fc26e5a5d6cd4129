#pragma once

#include "tessera/setup/run_setup.hpp"

namespace tessera {

// From now on SIGUSR1, SIGTERM, SIGHUP and a first SIGINT ask training to save and stop, and do not kill the process.
// Call it before any thread is started that does not block them.
void catch_stop_signals();

// Starts the run, or continues it from its newest sound checkpoint, until it has finished, is interrupted or is
// stopped. Collective.
ExitStatus train(RunSetup setup, const Job& job);

}  // namespace tessera
