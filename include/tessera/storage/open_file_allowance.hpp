#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdint>

namespace tessera {

// How many files one reader may keep open. Most descriptors are left to MPI and to the run's other data.
inline int64_t open_file_allowance() { return std::clamp<int64_t>(sysconf(_SC_OPEN_MAX) / 8, 1, 128); }

}  // namespace tessera
