#include "device/host_limits.hpp"

#include <limits>
#include <map>

#include "catch.hpp"
#include "temporary_folder.hpp"
#include "tessera/core/units.hpp"

using namespace tessera;

namespace {

using Files = std::map<std::string, std::string>;

// Of a host with 500 GiB available and these files.
void write_host(const test::TemporaryFolder& root, Files files) {
  files["proc/meminfo"] = "MemTotal: 536870912 kB\nMemFree: 1024 kB\nMemAvailable: 524288000 kB\n";
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories(std::filesystem::path(root.path(name)).parent_path());
    root.write(name, text);
  }
}

void check_limits(Files files, int64_t bytes, int processors) {
  const test::TemporaryFolder root;
  write_host(root, std::move(files));
  CHECK(available_host_bytes(root.path("")) == bytes);
  CHECK(processor_quota(root.path("")) == processors);
}

}  // namespace

TEST_CASE("without limits, the host's available memory counts", "[device]") {
  check_limits({{"proc/self/cgroup", "1:cpu:/\n0::/user\n"},
                {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
                {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"},
                {"sys/fs/cgroup/user/memory.max", "max\n"},
                {"sys/fs/cgroup/user/cpu.max", "max 100000\n"}},
               500 * GiB, std::numeric_limits<int>::max());
}

TEST_CASE("a job's limits hold for its tasks under cgroup v2", "[device]") {
  check_limits({{"proc/self/cgroup", "0::/job/task\n"},
                {"sys/fs/cgroup/job/memory.max", "17179869184\n"},
                {"sys/fs/cgroup/job/memory.stat", "anon 1073741824\nfile 8589934592\ninactive_anon 7\n"},
                {"sys/fs/cgroup/job/cpu.max", "350000 100000\n"},
                {"sys/fs/cgroup/job/task/memory.max", "max\n"}},
               15 * GiB, 3);
}

TEST_CASE("a container's limits are at the top of its cgroup v1 folders", "[device]") {
  check_limits({{"proc/self/cgroup", "5:cpuset:/box\n4:memory:/box\n2:cpu,cpuacct:/box\n"},
                {"sys/fs/cgroup/memory/memory.limit_in_bytes", "17179869184\n"},
                {"sys/fs/cgroup/memory/memory.stat", "rss 5\ntotal_rss 2147483648\n"},
                {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n"},
                {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"}},
               14 * GiB, 1);
}

TEST_CASE("files in a tmpfs are not free memory", "[device]") {
  check_limits({{"proc/self/cgroup", "0::/job\n"},
                {"sys/fs/cgroup/job/memory.max", "17179869184\n"},
                {"sys/fs/cgroup/job/memory.stat", "anon 1073741824\nfile 8589934592\nshmem 4294967296\n"}},
               11 * GiB, std::numeric_limits<int>::max());
}

TEST_CASE("on Grace Hopper, the GPU's memory is not the host's", "[device]") {
  const test::TemporaryFolder root;
  write_host(root, {{"sys/devices/system/node/has_cpu", "0\n"},
                    {"sys/devices/system/node/has_memory", "0-1\n"},
                    {"sys/devices/system/node/node1/meminfo",
                     "Node 1 MemTotal: 99614720 kB\nNode 1 MemFree: 73400320 kB\nNode 1 Active(file): 5242880 kB\n"
                     "Node 1 Inactive(file): 15728640 kB\n"},
                    {"sys/bus/pci/devices/0009:0b:00.0/local_cpulist", "0-2,8,10-11\n"}});
  CHECK(available_host_bytes(root.path("")) == 500 * GiB);
  CHECK(available_host_bytes(root.path(""), true) == 410 * GiB);
  CHECK(cached_bytes(1, root.path("")) == 20 * GiB);
  CHECK(processors_near("0009:0B:00.0", root.path("")) == std::set{0, 1, 2, 8, 10, 11});
  CHECK(processors_near("0000:00:00.0", root.path("")).empty());
}
