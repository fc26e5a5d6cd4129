#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tessera/comm/job.hpp"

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

// The processors to which a rank narrows itself, of those that it `may` use, to be `near` its GPU. Empty if they would
// give it less than half of its threads, since `neighbours` ranks, itself included, want the same ones.
std::set<int> binding_near(const std::set<int>& may, const std::set<int>& near, int threads, int neighbours);
// Collective over the node's ranks. Threads that start later inherit it. False if the rank may use none of `near`.
bool bind_near(const std::set<int>& near, int threads, const Job& node);

}  // namespace tessera
