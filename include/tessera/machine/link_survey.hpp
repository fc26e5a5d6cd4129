#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tessera/machine/cluster.hpp"

// The arithmetic of measuring links: whom to pair, and what the times mean. `nodes` names each rank's node.
namespace tessera {

struct RankPair {
  int low = 0, high = 0;
  auto operator<=>(const RankPair&) const = default;
};

// Ten rounds at most, each of disjoint pairs, which are all within nodes or all between them. Every pair in a node of
// up to eight ranks meets. Between nodes all ranks talk at once, as in training, and so share their node's ports.
// Unless it is `thorough`, there is one round of each kind.
std::vector<std::vector<RankPair>> pairing_rounds(const std::vector<int>& nodes, bool thorough = true);

struct TransferTime {
  int64_t bytes = 0;
  double seconds = 0;
};

// The line with the least squared relative error whose latency is not negative. It takes positive times for two sizes
// or more.
Link fit_link(std::span<const TransferTime> times);

struct PairLink {
  RankPair pair;
  Link link;
};

struct LinkClass {
  int pairs = 0;
  Link median;
  PairLink slowest, fastest;  // By bandwidth.
};

struct LinkClasses {
  std::optional<LinkClass> within_node, between_nodes;  // Empty without such a pair.
  std::vector<std::string> warnings;                    // Where these two classes fit the links badly.
};

LinkClasses classify_links(std::span<const PairLink> links, const std::vector<int>& nodes);

}  // namespace tessera
