#pragma once

#include <optional>

#include "tessera/machine/cluster.hpp"
#include "tessera/machine/target.hpp"
#include "tessera/setup/run_setup.hpp"

namespace tessera {

// Collective. The rates in the file that parallel.cluster names, if it names one. Refuses a file for another device.
std::optional<Cluster> cluster_of_job(const RunSetup& setup, DeviceKind kind, const Job& job);

}  // namespace tessera
