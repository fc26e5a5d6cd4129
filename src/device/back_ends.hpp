#pragma once

#include <memory>
#include <string>

#include "tessera/core/units.hpp"
#include "tessera/device/device.hpp"

namespace tessera {

// Collective. Agrees on one thread count for all ranks, sets OpenMP to it, and warns of a launcher's narrow binding.
int choose_threads(std::optional<int> requested, const Job& job);

// Collective. Logs the first rank's warning that is not empty.
void warn_for_any(const Job& job, const std::string& own);

// No MPI call moves more than `piece_bytes` for one rank. That keeps counts within an int and MPI's temporaries small.
std::unique_ptr<Device> open_cpu_device(const Target& target, const Job& job, int64_t piece_bytes = 4 * MiB);

// What this rank sees, found without any of NVIDIA's shared libraries but the driver's.
struct GpuSurvey {
  int usable = 0;
  bool given = false;  // The job has GPUs, whether they work or not.
  std::string reason;  // Why none is usable.
};
GpuSurvey survey_gpus();

// Collective, and throws SharedError.
std::unique_ptr<Device> open_cuda_device(const Target& target, bool share_gpu, const Job& job);

}  // namespace tessera
