#include "gpu_choice.hpp"

#include <algorithm>
#include <cstdlib>
#include <set>
#include <string_view>

namespace tessera::cuda {
namespace {

constexpr int oldest_capability = 80;

std::string dotted(int cuda_version) { return fmt::format("{}.{}", cuda_version / 1000, cuda_version % 1000 / 10); }

bool names_a_gpu(std::string_view list) { return !list.empty() && list[0] != '-' && list != "NoDevFiles"; }

std::string obstacle(const DriverReport& report) {
  if (report.driver_version == 0) return "no NVIDIA driver is installed";
  if (report.driver_version / 1000 < report.runtime_version / 1000 && report.capabilities.empty()) {
    return fmt::format("the NVIDIA driver supports CUDA {}, and this build needs {}", dotted(report.driver_version),
                       dotted(report.runtime_version / 1000 * 1000));
  }
  if (!report.error.empty()) return fmt::format("the NVIDIA driver reports: {}", report.error);
  if (report.capabilities.empty()) return "no GPU is visible";
  const int oldest = std::ranges::min(report.capabilities);
  if (oldest >= oldest_capability) return {};
  return fmt::format("a visible GPU is sm_{}, and Tessera needs sm_{} (A100) or newer", oldest, oldest_capability);
}

}  // namespace

bool launcher_gave_gpus() {
  // An empty list here hides whatever Slurm allocated.
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) return names_a_gpu(visible);
  return std::ranges::any_of(std::initializer_list<const char*>{"SLURM_STEP_GPUS", "SLURM_JOB_GPUS"},
                             [](const char* variable) {
                               const char* list = std::getenv(variable);
                               return list != nullptr && names_a_gpu(list);
                             });
}

GpuSurvey judge(const DriverReport& report, bool launcher_gave) {
  GpuSurvey survey{.given = launcher_gave || !report.capabilities.empty(), .reason = obstacle(report)};
  if (survey.reason.empty()) survey.usable = static_cast<int>(report.capabilities.size());
  return survey;
}

int choose_gpu(int visible, int rank_on_node) { return rank_on_node % visible; }

bool check_sharing(std::span<const GpuClaim> node, bool intended) {
  std::map<std::string, int> holders;
  std::string first_clash;
  for (const GpuClaim& claim : node) {
    const auto [holder, fresh] = holders.emplace(claim.uuid, claim.rank);
    if (!fresh && first_clash.empty()) first_clash = fmt::format("ranks {} and {}", holder->second, claim.rank);
  }
  if (first_clash.empty() || intended) return !first_clash.empty();
  refuse(
      "{0} would share one GPU: their node runs {1} ranks on {2} GPU{3}. Start one rank for each GPU, with "
      "`srun --ntasks-per-node={2} --gpus-per-node={2}` or `mpirun --map-by ppr:{2}:node`, or ask for "
      "`--gpus-per-node={1}`. To share a GPU on purpose, which is slow, set run.share_gpu=true",
      first_clash, node.size(), holders.size(), holders.size() == 1 ? "" : "s");
}

std::string idle_gpus(std::span<const GpuClaim> node, int visible) {
  std::set<std::string> used;
  for (const GpuClaim& claim : node) used.insert(claim.uuid);
  if (std::ssize(used) >= visible) return {};
  return fmt::format(
      "the node of rank {0} leaves {1} of its {2} GPUs idle. To use them all, start one rank for each, with "
      "`srun --ntasks-per-node={2}` or `mpirun --map-by ppr:{2}:node`",
      node.front().rank, visible - std::ssize(used), visible);
}

std::map<std::string, std::string> nccl_defaults(const NcclSituation& situation) {
  // Programs are proved free of deadlock for launches in the host's order. RAS would listen on a fixed port.
  std::map<std::string, std::string> settings = {{"NCCL_LAUNCH_ORDER_IMPLICIT", "1"}, {"NCCL_RAS_ENABLE", "0"}};
  // Sums formed inside an NVSwitch have no fixed order.
  if (situation.deterministic || situation.sharing) settings["NCCL_NVLS_ENABLE"] = "0";
  if (!situation.sharing) return settings;
  // NCCL rejects two ranks on one GPU of one host, so each poses as a host of its own and talks through sockets.
  settings.insert({{"NCCL_HOSTID", fmt::format("tessera-rank-{}", situation.rank)},
                   {"NCCL_NET", "Socket"},
                   {"NCCL_P2P_DISABLE", "1"},
                   {"NCCL_SHM_DISABLE", "1"},
                   {"NCCL_IB_DISABLE", "1"},
                   {"NCCL_MNNVL_ENABLE", "0"},
                   {"NCCL_MAX_CTAS", "2"}});
  if (situation.one_node) settings["NCCL_SOCKET_IFNAME"] = "lo";
  return settings;
}

}  // namespace tessera::cuda
