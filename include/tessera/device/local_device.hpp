#pragma once

#include "tessera/device/device.hpp"

namespace tessera {

// For a job of one rank: the CPU device that each of so many ranks on this host would have, but with all of the host's
// memory. It logs no choice.
std::unique_ptr<Device> open_local_device(int ranks, std::optional<int> threads, const Job& job);

// One rank's device on which every kernel is the reference one.
std::unique_ptr<Device> open_reference_device();

}  // namespace tessera
