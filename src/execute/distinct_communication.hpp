#pragma once

#include <vector>

#include "tessera/program/program.hpp"

namespace tessera {

// The program's communication without repeats: the first collective of each kind and size on each communicator, and the
// first message of each size to and from each peer. All participants leave out the same ones, so what remains matches,
// and cannot deadlock if the program cannot.
std::vector<Instruction> distinct_communication(const Program& program);

}  // namespace tessera
