#include "host_limits.hpp"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "tessera/core/ascii.hpp"
#include "tessera/core/units.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// The number after the word `label`, or the file's first. Empty for a missing file and for "max" and -1: no limit.
std::optional<int64_t> read_number(const fs::path& path, const std::string& label = "") {
  std::ifstream file(path);
  std::string word;
  while (word != label && file >> word) {
  }
  int64_t number = 0;
  if (file >> number && number >= 0) return number;
  return std::nullopt;
}

// The folders of this process's control group and of all above it, in both versions of the interface.
std::vector<fs::path> control_groups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  std::string number, controllers, group;
  while (std::getline(file, number, ':') && std::getline(file, controllers, ':') && std::getline(file, group)) {
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / controllers);
    for (const fs::path& name : fs::path(group).relative_path()) folders.push_back(folders.back() / name);
  }
  return folders;
}

// Such as 0-3,8.
std::set<int> read_list(const fs::path& path) {
  std::ifstream file(path);
  std::set<int> numbers;
  for (int first = 0, last = 0; file >> first; file.ignore()) {
    last = first;
    if (file.peek() == '-') file.ignore() >> last;
    for (int number = first; number <= last; ++number) numbers.insert(number);
  }
  return numbers;
}

int64_t node_bytes(const fs::path& root, int node, const char* label) {
  return read_number(root / "sys/devices/system/node" / ("node" + std::to_string(node)) / "meminfo", label)
             .value_or(0) *
         KiB;
}

int64_t available_without_processors(const fs::path& root) {
  const fs::path nodes = root / "sys/devices/system/node";
  const std::set<int> with_processors = read_list(nodes / "has_cpu");
  int64_t bytes = 0;
  for (const int node : read_list(nodes / "has_memory")) {
    if (!with_processors.contains(node)) bytes += node_bytes(root, node, "MemFree:") + cached_bytes(node, root);
  }
  return bytes;
}

}  // namespace

int64_t available_host_bytes(const fs::path& root, bool beside_gpus) {
  const auto host = read_number(root / "proc/meminfo", "MemAvailable:");
  int64_t bytes = host ? *host * KiB : std::numeric_limits<int64_t>::max();
  if (beside_gpus) bytes -= available_without_processors(root);
  for (const fs::path& group : control_groups(root, "memory")) {
    // Files in a tmpfs count as shared memory, and cannot be dropped like a cache.
    for (const auto& [limit_file, own, shared] :
         {std::tuple{"memory.max", "anon", "shmem"}, {"memory.limit_in_bytes", "total_rss", "total_shmem"}}) {
      const auto used = [&](const char* label) { return read_number(group / "memory.stat", label).value_or(0); };
      if (const auto limit = read_number(group / limit_file))
        bytes = std::min(bytes, *limit - used(own) - used(shared));
    }
  }
  return std::max<int64_t>(bytes, 0);
}

int64_t cached_bytes(int node, const fs::path& root) {
  return node_bytes(root, node, "Active(file):") + node_bytes(root, node, "Inactive(file):");
}

std::set<int> processors_near(const std::string& device, const fs::path& root) {
  return read_list(root / "sys/bus/pci/devices" / lower_case(device) / "local_cpulist");
}

int64_t resident_bytes(const fs::path& root) {
  const fs::path status = root / "proc/self/status";
  return (read_number(status, "RssAnon:").value_or(0) + read_number(status, "RssShmem:").value_or(0)) * KiB;
}

int processor_quota(const fs::path& root) {
  int64_t processors = std::numeric_limits<int>::max();
  for (const fs::path& group : control_groups(root, "cpu")) {
    int64_t quota = read_number(group / "cpu.cfs_quota_us").value_or(0);
    int64_t period = read_number(group / "cpu.cfs_period_us").value_or(0);
    std::ifstream(group / "cpu.max") >> quota >> period;
    if (quota > 0 && period > 0) processors = std::min(processors, std::max<int64_t>(quota / period, 1));
  }
  return static_cast<int>(processors);
}

}  // namespace tessera
