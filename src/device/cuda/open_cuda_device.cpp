#include <algorithm>
#include <array>
#include <cstdlib>
#include <vector>

#include "../back_ends.hpp"
#include "../host_limits.hpp"
#include "../threads.hpp"
#include "cuda_device.hpp"
#include "gpu_choice.hpp"
#include "nccl_communicator.hpp"
#include "runtime.hpp"
#include "tessera/core/log.hpp"

namespace tessera {
namespace {

std::string uuid_of(int ordinal) {
  cudaDeviceProp properties{};
  cuda::check(cudaGetDeviceProperties(&properties, ordinal), "asking for a GPU's properties");
  return {properties.uuid.bytes, sizeof properties.uuid.bytes};
}

std::set<int> processors_of(int ordinal) {
  std::array<char, 32> address{};
  cuda::check(cudaDeviceGetPCIBusId(address.data(), address.size(), ordinal), "asking for a GPU's address");
  return processors_near(address.data());
}

std::vector<cuda::GpuClaim> gather_claims(const Job& node, int rank, const std::string& uuid) {
  const std::vector<std::string> ranks = node.gather_all(std::to_string(rank));
  const std::vector<std::string> uuids = node.gather_all(uuid);
  std::vector<cuda::GpuClaim> claims(node.size());
  for (int i = 0; i < node.size(); ++i) claims[i] = {std::stoi(ranks[i]), uuids[i]};
  return claims;
}

}  // namespace

GpuSurvey survey_gpus() {
  // With CUDA's 8 hardware queues, a stream that waits would hold up unrelated ones.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  cuda::DriverReport report{.runtime_version = CUDART_VERSION};
  cudaDriverGetVersion(&report.driver_version);
  int visible = 0;
  cudaError_t status = cudaGetDeviceCount(&visible);
  for (int ordinal = 0; ordinal < visible && status == cudaSuccess; ++ordinal) {
    int major = 0;
    int minor = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal);
    status = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, ordinal);
    report.capabilities.push_back(major * 10 + minor);
  }
  if (status != cudaSuccess && status != cudaErrorNoDevice) report.error = cudaGetErrorString(status);
  return cuda::judge(report, cuda::launcher_gave_gpus());
}

std::unique_ptr<Device> open_cuda_device(const Target& target, bool share_gpu, const Job& job) {
  const Job node = job.node();
  int ordinal = 0, visible = 0;
  std::string uuid;
  std::set<int> near;
  job.agree([&] {
    const GpuSurvey gpus = survey_gpus();
    if (gpus.usable == 0) refuse("rank {} cannot use a GPU: {}", job.rank(), gpus.reason);
    visible = gpus.usable;
    ordinal = cuda::choose_gpu(visible, node.rank());
    uuid = uuid_of(ordinal);
    near = processors_of(ordinal);
  });
  const std::vector<cuda::GpuClaim> claims = gather_claims(node, job.rank(), uuid);
  warn_for_any(job, cuda::idle_gpus(claims, visible));
  const bool is_near = bind_near(near, target.threads, node);
  warn_for_any(job, is_near
                        ? ""
                        : fmt::format("the launcher has bound {} to cores far from its GPU, which slows offload and "
                                      "saves. Use srun --cpu-bind=none or mpirun --bind-to none",
                                      job.rank_and_host()));

  const HostMemory host_memory(node, true);
  std::unique_ptr<Device> device;
  job.agree([&] {
    const cuda::NcclSituation situation{.rank = job.rank(),
                                        .deterministic = target.deterministic,
                                        .sharing = cuda::check_sharing(claims, share_gpu),
                                        .one_node = node.size() == job.size()};
    for (const auto& [name, value] : cuda::nccl_defaults(situation)) setenv(name.c_str(), value.c_str(), 0);
    cuda::check(cudaSetDevice(ordinal), "opening the GPU");
    if (job.size() > 1) cuda::load_nccl();  // Checked here, where an error reaches every rank.
    const auto ranks_on_gpu = static_cast<int>(std::ranges::count(claims, uuid, &cuda::GpuClaim::uuid));
    device = cuda::make_cuda_device(target, ranks_on_gpu, host_memory);
  });
  return device;
}

}  // namespace tessera
