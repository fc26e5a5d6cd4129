// Takes the CUDA back end's place in a build without nvcc.
#include "../back_ends.hpp"
#include "gpu_choice.hpp"
#include "kernels/all.hpp"

namespace tessera {
namespace {

// So that a kernel without CUDA code fails in this build too. It checks declarations only.
struct AnyLauncher {};
template <class K>
concept RunsOnGpu = requires(const K& k, AnyLauncher& launcher) { cuda::run(k, launcher); };
template <RunsOnGpu... K>
constexpr bool all_run_on_gpu(const std::variant<K...>&) {
  return true;
}
static_assert(all_run_on_gpu(Kernel{}));

}  // namespace

GpuSurvey survey_gpus() {
  return {.given = cuda::launcher_gave_gpus(), .reason = "this build of Tessera has no CUDA back end"};
}

std::unique_ptr<Device> open_cuda_device(const Target&, bool, const Job&) {
  throw SharedError(ExitStatus::bad_input, survey_gpus().reason);
}

}  // namespace tessera
