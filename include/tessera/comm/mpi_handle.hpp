#pragma once

#include <mpi.h>

#include "tessera/comm/job.hpp"

namespace tessera {

// Never freed: MPI_Comm_free is collective, and a failing rank must not wait for the others.
struct Job::Handle {
  MPI_Comm communicator;
};

}  // namespace tessera
