#pragma once

#include "tessera/setup/run_setup.hpp"

namespace tessera {

// The weights with which this deck would start a run now. Collective.
Origin find_origin(const RunSetup& setup, const Job& job);

}  // namespace tessera
