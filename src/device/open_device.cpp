#include <array>

#include "back_ends.hpp"
#include "tessera/core/log.hpp"

namespace tessera {
namespace {

DeviceKind choose_kind(std::optional<DeviceKind> requested, const Job& job) {
  if (requested == DeviceKind::cpu) return DeviceKind::cpu;
  const GpuSurvey gpus = survey_gpus();
  std::array<int64_t, 1> ranks_with_gpus = {gpus.given ? 1 : 0};
  job.sum(ranks_with_gpus);
  if (!requested && ranks_with_gpus[0] == 0) {
    note(fmt::format("run.device = auto chose the CPU: {}", gpus.reason));
    return DeviceKind::cpu;
  }
  job.agree([&] {
    if (gpus.usable > 0) return;
    refuse(
        "{}, but rank {} cannot use one: {}. To run without, set run.device=cpu, or --device cpu where no deck is read",
        requested ? "run.device = cuda asks for a GPU" : "this job has GPUs", job.rank(), gpus.reason);
  });
  if (!requested) note("run.device = auto chose CUDA");
  return DeviceKind::cuda;
}

}  // namespace

std::unique_ptr<Device> open_device(const DeviceRequest& request, const Job& job) {
  const Target target{.kind = choose_kind(request.kind, job),
                      .threads = choose_threads(request.threads, job),
                      .deterministic = request.deterministic};
  // A deck that asks for the CPU needs no warning.
  if (target.kind == DeviceKind::cpu && !request.kind) {
    if (!request.deterministic) warn("run.deterministic has no effect on the CPU");
    if (request.share_gpu) warn("run.share_gpu has no effect on the CPU");
  }
  auto device =
      target.kind == DeviceKind::cpu ? open_cpu_device(target, job) : open_cuda_device(target, request.share_gpu, job);
  note(fmt::format("device  {}", device->description()));
  return device;
}

}  // namespace tessera
