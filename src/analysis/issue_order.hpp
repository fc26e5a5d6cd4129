#pragma once

#include <vector>

#include "tessera/program/program.hpp"

namespace tessera::simulator {

// What holds an instruction back within its own rank, as the back end runs it.
struct IssueOrder {
  // Indices of earlier instructions, or -1.
  struct Prerequisites {
    int finished = -1;  // An exchange counts as finished once the earlier ones on its stream are too.
    int launched = -1;  // Communication that must have been launched, but need not have finished.
  };

  std::vector<std::vector<int>> lanes;       // Instructions that follow one another.
  std::vector<Prerequisites> prerequisites;  // By instruction.
};

// A GPU has a lane for each stream. NCCL launches all communication in the host's order, and a communicator does one
// thing at a time.
IssueOrder order_on_gpu(const Program& program);

// A CPU has one lane, on which only exchanges are asynchronous. It blocks on their messages only at a wait, or at
// further work on their stream.
IssueOrder order_on_cpu(const Program& program);

}  // namespace tessera::simulator
