#pragma once

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>

// What Linux lets this job use on this host. A test gives a `root` with proc and sys folders of its own.
namespace tessera {

// The host's available memory, or what the tightest control group has left. File caches count as available.
// Beside GPUs, NUMA nodes without processors do not count: on Grace Hopper they are the GPUs' own memory.
int64_t available_host_bytes(const std::filesystem::path& root = "/", bool beside_gpus = false);

// The file caches in one NUMA node, which Linux drops when the memory is needed.
int64_t cached_bytes(int node, const std::filesystem::path& root = "/");

// The processors next to a PCI device, such as 0000:3B:00.0. Empty if Linux does not say.
std::set<int> processors_near(const std::string& device, const std::filesystem::path& root = "/");

// What this process holds in memory, without the files that it has mapped.
int64_t resident_bytes(const std::filesystem::path& root = "/");

// The processors' worth of time that the tightest control group allows, at least 1. Without a quota, the largest int.
int processor_quota(const std::filesystem::path& root = "/");

}  // namespace tessera
