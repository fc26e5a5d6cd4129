#pragma once

#include <functional>
#include <vector>

#include "tessera/execute/engine.hpp"

namespace tessera {

// For DPO: gives each source the log-ratios of its pairs under the run's initial weights, computing those that
// `references` lacks. It drops the lists of other data, and skips a null source. Collective.
// While the engine's own weights are the initial ones, `go_on` is asked now and then, with the seconds since the last
// time. If it says no, this returns false, and `references` holds what is done.
bool supply_references(const RunSetup& setup, std::vector<DataSource*> sources, Engine& engine, References& references,
                       const Job& job, const std::function<bool(double seconds)>& go_on = {});

}  // namespace tessera
