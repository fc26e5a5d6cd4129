#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

namespace tessera {

// Cores are physical ones: a second hardware thread on a core does not speed up a matmul.
struct NodeCores {
  std::vector<std::set<int>> bindings;  // The cores on which each of the node's ranks may run.
  int allocated = 1;                    // What the job could use on this node if no rank were bound.
};

struct ThreadChoice {
  int threads = 1;
  std::string warning;  // Empty if all is well.
};

// For all of the node's ranks.
ThreadChoice decide_threads(std::optional<int> requested, const NodeCores& node);

}  // namespace tessera
