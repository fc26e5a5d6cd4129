#pragma once

#include "tessera/comm/job.hpp"

namespace tessera::cli {

// From now on, a fatal signal first prints the rank, its host and what it was doing. Then it takes its usual course:
// MPI's backtrace, a core dump, and the launcher ends the job.
void report_crashes(const Job& job);

}  // namespace tessera::cli
