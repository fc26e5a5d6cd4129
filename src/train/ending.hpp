#pragma once

#include <string>

#include "tessera/core/error.hpp"

namespace tessera {

// How a job ends, and why. A run that has finished has a cause only if its user must know something of its result.
struct Ending {
  ExitStatus status = ExitStatus::finished;
  std::string cause;
};

}  // namespace tessera
