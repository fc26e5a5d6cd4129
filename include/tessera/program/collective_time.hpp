#pragma once

#include <cstdint>

#include "tessera/machine/cluster.hpp"
#include "tessera/program/program.hpp"

// `bytes` is the larger side on one rank (for an all-to-all, all that one rank holds). One member takes no time.
namespace tessera {

// How a group's ranks are distributed over the nodes.
struct Spread {
  int members = 1, nodes = 1;
  int fewest = 1;  // The fewest members on any of those nodes.
};

// A transfer that has its links to itself.
struct TransferCost {
  double seconds = 0;
  double within_node = 0, between_nodes = 0;  // Seconds for which it occupies each of a rank's links.
};

TransferCost collective_cost(CollectiveKind kind, int64_t bytes, const Spread& group, const Cluster& cluster);

// For the ranks 0, stride, 2 stride and so on. It equals the simulator's time on uncontended links.
double collective_seconds(CollectiveKind kind, int64_t bytes, int members, int stride, const Cluster& cluster);

// Over one kind of link.
double collective_seconds(CollectiveKind kind, int64_t bytes, int ranks, const Link& link);

}  // namespace tessera
