#pragma once

#include <functional>
#include <vector>

#include "tessera/execute/engine.hpp"

namespace tessera {

// Asked now and then, with the seconds since the last time. It calls `restore_weights` before it saves the engine's
// state.
using GoOn = std::function<bool(double seconds, const std::function<void()>& restore_weights)>;

// For DPO: gives each source the log-ratios of its pairs under the run's initial weights, computing those that
// `references` lacks. It drops the lists of other data, and skips a null source. Collective.
// If `go_on` says no, this returns false, and `references` holds what is done.
bool supply_references(const RunSetup& setup, std::vector<DataSource*> sources, Engine& engine, References& references,
                       const Job& job, const GoOn& go_on = {});

}  // namespace tessera
