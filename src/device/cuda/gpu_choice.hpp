#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "../back_ends.hpp"

// Which GPU a rank takes. Nothing here calls CUDA.
namespace tessera::cuda {

// Whether the environment names GPUs for this job.
bool launcher_gave_gpus();

struct DriverReport {
  int driver_version = 0;  // As CUDA counts: 13000 is 13.0. It is 0 without a driver.
  int runtime_version = 0;
  std::string error;              // Why the devices could not be counted.
  std::vector<int> capabilities;  // Of each visible device: 90 is sm_90.
};
GpuSurvey judge(const DriverReport& report, bool launcher_gave);

// Among `visible` devices. Ranks beyond their number wrap round, and `check_sharing` finds them.
int choose_gpu(int visible, int rank_on_node);

struct GpuClaim {
  int rank = 0;
  std::string uuid;
};
// Whether two of a node's ranks hold one GPU, which is refused unless it is `intended`.
bool check_sharing(std::span<const GpuClaim> node, bool intended);

// A warning if the node's ranks leave some of the `visible` GPUs unused, and otherwise nothing.
std::string idle_gpus(std::span<const GpuClaim> node, int visible);

struct NcclSituation {
  int rank = 0;
  bool deterministic = true;
  bool sharing = false;  // Some ranks of this node share a GPU.
  bool one_node = false;
};
// Environment variables for NCCL, where the user has not set them.
std::map<std::string, std::string> nccl_defaults(const NcclSituation& situation);

}  // namespace tessera::cuda
