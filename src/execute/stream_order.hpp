#pragma once

#include <cstdint>
#include <vector>

#include "tessera/program/program.hpp"

namespace tessera {

// The instructions' indices in an order that a GPU might produce: each stream in order, each wait after its record,
// and all communication in issue order.
std::vector<int> random_legal_order(const Program& program, uint64_t seed);

}  // namespace tessera
