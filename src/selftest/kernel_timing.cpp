#include <algorithm>

#include "check_staging.hpp"
#include "tessera/core/stopwatch.hpp"
#include "tessera/core/units.hpp"
#include "tessera/machine/kernel_time.hpp"

namespace tessera {
namespace {

using namespace check;

double seconds_per_launch(StagedKernel& staged, int64_t launches) {
  const Stopwatch watch;
  staged.run(launches);
  return watch.seconds() / static_cast<double>(launches);
}

}  // namespace

std::optional<KernelTiming> time_kernel(Device& device, const KernelCase& test) {
  if (!StagedKernel::fits(device, test)) return std::nullopt;
  StagedKernel staged(device, test);
  const std::vector<Bytes> blocks = random_operands(test, MiB + buffer_alignment);
  staged.upload(blocks);
  staged.prepare();
  staged.upload(blocks);
  staged.run(1);
  constexpr double measuring_seconds = 0.1;
  const double launches = std::clamp(measuring_seconds / seconds_per_launch(staged, 1), 1.0, 200.0);
  return KernelTiming{seconds_per_launch(staged, static_cast<int64_t>(launches)), traffic_bytes(test.kernel),
                      work_of(test.kernel).matmul_operations};
}

}  // namespace tessera
