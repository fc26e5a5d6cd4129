#pragma once

#include "tessera/runtime/run_data.hpp"

// run_data.hpp for a network. All of it is collective.
namespace tessera {

RunData open_network_data(const RunSetup& setup, const Job& job);
int64_t count_network_samples(const RunSetup& setup, const Job& job);

// Compares the deck's datasets with those on which the weights were trained.
void settle_fields(RunSetup& setup, const Job& job);

}  // namespace tessera
