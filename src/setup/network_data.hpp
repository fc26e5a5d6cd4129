#pragma once

#include "tessera/setup/run_data.hpp"

// run_data.hpp for a network. All of it is collective.
namespace tessera {

RunData open_network_data(const RunSetup& setup, const Job& job);
int64_t count_network_samples(const RunSetup& setup, const Job& job);

// Adds to the checkpoint's header what its version did not record of the training data.
void complete_header(RunSetup& setup, const Job& job);

}  // namespace tessera
