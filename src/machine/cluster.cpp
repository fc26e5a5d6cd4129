#include "tessera/machine/cluster.hpp"

#include <algorithm>
#include <cmath>

#include "tessera/core/units.hpp"

namespace tessera {
namespace {

// The device's bf16, attention and memory rates fit kernels timed on an H100. The other figures are estimates, for a
// node with PCIe 5, NVLink and a 400 Gbit/s port for each device.
constexpr Cluster h100_nodes = {.device = {.fp32_rate = 50e12,
                                           .bf16_rate = 680e12,
                                           .attention_efficiency = 0.50,
                                           .attention_backward_efficiency = 0.30,
                                           .memory_bandwidth = 2.7e12,
                                           .launch_seconds = 3e-6,
                                           .fp8_rate = 1250e12,
                                           .collective_share = 0.15,
                                           .message_share = 0.03},
                                .host = {.fp32_rate = 1e12,
                                         .bf16_rate = 2e12,
                                         .memory_bandwidth = 50e9,
                                         .launch_seconds = 10e-6,
                                         .kind = DeviceKind::cpu},
                                .node_devices = 8,
                                .host_link = {10e-6, 50e9},
                                .within_node = {5e-6, 360e9},
                                .between_nodes = {15e-6, 45e9},
                                .messages_within_node = 40e9,
                                .messages_between_nodes = 28e9,
                                .hop_within_node = 1.9e-6,
                                .hop_between_nodes = 4e-6};

// A rank has two cores, which are both its device and its host.
constexpr Processor two_cores = {.fp32_rate = 200e9,
                                 .bf16_rate = 400e9,
                                 .attention_efficiency = 0.5,
                                 .attention_backward_efficiency = 0.5,
                                 .memory_bandwidth = 20e9,
                                 .launch_seconds = 2e-6,
                                 .kind = DeviceKind::cpu,
                                 .operand_bandwidth = 16e9,
                                 .vector_rate = 80e9,
                                 .all_reduce_bandwidth = 4e9,
                                 .reduce_scatter_bandwidth = 2e9};
constexpr Cluster cpu_nodes = {.device = two_cores,
                               .host = two_cores,
                               .node_devices = 8,
                               .host_link = {1e-6, 10e9},
                               .within_node = {2e-6, 5e9},
                               .between_nodes = {5e-6, 1.5e9}};

// A parallel file system that other jobs use too.
constexpr double typical_node_storage = 1e9, typical_storage = 20e9;

// NCCL gives each connection of each channel 10 MiB at the receiver and 2 MiB at the sender. On NVLink, collectives
// have 24 channels. Messages have 32 for each peer, whose connections take 2 MiB more.
constexpr int64_t ring_bytes = 24 * (12 * MiB), peer_bytes = 32 * (14 * MiB);
constexpr int64_t bookkeeping_bytes = 32 * MiB, shared_network_bytes = 64 * MiB;
constexpr int usual_node_devices = 8;

// The mean of the largest of two or more standard normal numbers, to within 0.12 for up to 65,536.
double expected_maximum(int count) { return std::sqrt(2 * std::log(static_cast<double>(count))) - 0.53; }

}  // namespace

double collective_share(const Cluster& cluster) {
  return communication_overlaps(cluster) ? cluster.device.collective_share : 0;
}

double message_share(const Cluster& cluster) {
  return communication_overlaps(cluster) ? cluster.device.message_share : 0;
}

double compute_stretch(const Cluster& cluster, int ranks, bool messages) {
  const double slowest = ranks > 1 ? 1 + cluster.device.speed_spread * expected_maximum(ranks) : 1;
  return messages ? slowest / (1 - message_share(cluster)) : slowest;
}

Link message_link(const Cluster& cluster, bool between_nodes) {
  const Link& link = between_nodes ? cluster.between_nodes : cluster.within_node;
  const double own = between_nodes ? cluster.messages_between_nodes : cluster.messages_within_node;
  if (own == 0) return link;
  // MPI's sends can outrun its collectives, but NCCL's cannot.
  return {link.latency, cluster.device.kind == DeviceKind::cuda ? std::min(own, link.bandwidth) : own};
}

Link message_link(const Cluster& cluster, bool between_nodes, bool group_spans_nodes) {
  Link link = message_link(cluster, between_nodes);
  if (group_spans_nodes && cluster.device.kind == DeviceKind::cuda && cluster.messages_between_nodes > 0)
    link.bandwidth = std::min(link.bandwidth, cluster.messages_between_nodes);
  return link;
}

int64_t communicator_bytes(DeviceKind kind, int members, bool messages) {
  if (kind == DeviceKind::cpu || members <= 1) return 0;
  // A pipeline's rank has one peer in each. A communicator that spans nodes has only two channels for a peer.
  if (messages) return bookkeeping_bytes + (members > usual_node_devices ? shared_network_bytes : peer_bytes);
  // Small sums connect a tree too, which shares about half of its connections with the ring.
  return bookkeeping_bytes + (members > 2 ? ring_bytes * 3 / 2 : ring_bytes);
}

int64_t all_to_all_peer_bytes(DeviceKind kind) { return kind == DeviceKind::cpu ? 0 : peer_bytes; }

double save_seconds(const Cluster& cluster, int64_t bytes, int nodes) {
  const double each = cluster.node_storage_bandwidth > 0 ? cluster.node_storage_bandwidth : typical_node_storage;
  const double all = cluster.storage_bandwidth > 0 ? cluster.storage_bandwidth : std::max(typical_storage, each);
  return static_cast<double>(bytes) / std::min(each * nodes, all);
}

Cluster typical_cluster(DeviceKind kind) { return kind == DeviceKind::cuda ? h100_nodes : cpu_nodes; }

}  // namespace tessera
