#pragma once

#include <vector>

#include "tessera/analysis/simulator.hpp"

namespace tessera::simulator {

struct Price {
  double BusySeconds::*kind = nullptr;  // Null for a record or a wait.
  // For communication, only the rank's own CPU time on messages: the rest depends on its peers.
  double seconds = 0;

  bool crosses_host_link() const { return kind == &BusySeconds::to_device || kind == &BusySeconds::to_host; }
};

// By instruction.
std::vector<Price> prices_of(const Program& program, const Cluster& cluster);

}  // namespace tessera::simulator
