#pragma once

#include "tessera/execute/executor.hpp"
#include "tessera/planner/planner.hpp"
#include "tessera/setup/run_setup.hpp"

namespace tessera {

// Collective. Plans for this job's devices, verifies the programs, and leaves the executor prepared for them, with
// uninitialised arenas. Automatic placement first runs a rehearsal, to learn what libraries take outside the arenas.
PlannedModel plan_job(const RunSetup& setup, std::optional<int64_t> last_step, Device& device, Executor& executor,
                      const Job& job);

}  // namespace tessera
