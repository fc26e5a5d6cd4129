#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tessera/machine/cluster.hpp"

// The cluster file: docs/reference/clusters.md describes its keys.
namespace tessera {

struct ClusterFile {
  DeviceKind kind = DeviceKind::cpu;
  int64_t device_bytes = 0;     // Of one device.
  int64_t node_host_bytes = 0;  // Of a whole node.
  Cluster cluster;              // What is sustained: the file's rates times its efficiencies.
  std::string kind_origin;      // File and line, for messages.
  int threads = 1;              // Of one rank. A CPU's rates and workspaces depend on them.
};

// `file` names the text in messages.
ClusterFile parse_cluster_file(std::string_view text, const std::string& file);

// With every key. `remarks` become comments beside the keys that they name.
std::string format_cluster_file(const ClusterFile& contents, const std::map<std::string_view, std::string>& remarks);

// All that a file can set in a Cluster, by key, in bytes, operations and seconds. Refinements that are left out
// are not listed, so that a new key does not outdate stored plans.
std::vector<std::pair<std::string, double>> sustained_figures(const Cluster& cluster);

}  // namespace tessera
