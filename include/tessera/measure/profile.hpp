#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "tessera/device/device.hpp"
#include "tessera/machine/cluster_file.hpp"

namespace tessera {

// Collective. Measures the allocation, logs a table of the results, and returns the text of its cluster file.
std::string profile_allocation(Device& device, const Job& job);

// Needs no MPI. `origin` is where the deck sets parallel.cluster.
ClusterFile read_cluster_file(const std::filesystem::path& path, const std::string& origin);

// For so many CPU ranks on this host, which share its cores and its free memory. The rates for the precision `measured`
// are measured here, quickly; the others are typical of so many threads. It starts MPI, for one rank.
ClusterFile local_cluster_file(int ranks, std::optional<int> threads, std::optional<DType> measured);

}  // namespace tessera
