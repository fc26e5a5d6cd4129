#pragma once

#include "tessera/setup/task.hpp"

namespace tessera {

const Task& language_task();
const Task& network_task();

// Collective. Fills in the entries of both sources.
void find_entries(RunData& data, const DataSettings& settings, const HeldOut& train, const Job& job);

}  // namespace tessera
