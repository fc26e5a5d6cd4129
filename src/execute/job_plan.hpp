#pragma once

#include "tessera/execute/engine.hpp"
#include "tessera/planner/planner.hpp"
#include "tessera/setup/run_setup.hpp"

namespace tessera {

// Collective. Plans for this job's devices, verifies the programs, and leaves the executor prepared for them, with
// uninitialised arenas. Automatic placement first runs a rehearsal, to learn what libraries take outside the arenas.
PlannedJob plan_job(const RunSetup& setup, std::optional<int64_t> last_step, Device& device, Executor& executor,
                    const Job& job);

std::unique_ptr<Device> open_device_for(const RunSettings& run, const Job& job);

}  // namespace tessera
