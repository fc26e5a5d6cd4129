#pragma once

#include <cstdint>

#include "tessera/machine/target.hpp"

namespace tessera {

struct Link {
  double latency = 0;    // Seconds.
  double bandwidth = 0;  // Bytes a second, in each direction, for one device.

  double seconds(int64_t bytes) const { return latency + static_cast<double>(bytes) / bandwidth; }
};

// What one rank's kernels sustain, on its device or on its share of the host's cores.
struct Processor {
  double fp32_rate = 0, bf16_rate = 0;  // Operations a second in large matmuls; a multiply-add is two.
  // The share of that rate which attention reaches, counting the matmuls of the causal half alone.
  double attention_efficiency = 1, attention_backward_efficiency = 1;
  double memory_bandwidth = 0;  // Bytes a second, read and written.
  double launch_seconds = 0;    // Added to every kernel.
  DeviceKind kind = DeviceKind::cuda;

  // Refinements, each of which is left out where it is 0. docs/internals/simulator.md gives the laws.
  double fp8_rate = 0;           // With one scale for each factor. Without it, 8-bit factors are widened to bf16.
  double operand_bandwidth = 0;  // A matmul takes its operands' bytes at this rate, on top of its arithmetic.
  double vector_rate = 0;        // Operations a second outside matmuls.
  double cache_bytes = 0, cache_bandwidth = 0;
  // Bytes of the larger side a second, on top of the link's time: the copies and sums that MPI makes.
  double all_reduce_bandwidth = 0, reduce_scatter_bandwidth = 0;
  // Of a GPU's multiprocessors: what a running collective holds, and what pending messages hold on average.
  double collective_share = 0, message_share = 0;
  double speed_spread = 0;  // The standard deviation of the devices' speeds, as a share of their mean.

  // The data sheet's rates, for the MFU. They are 0 where only the sustained ones are known.
  double fp32_peak = 0, bf16_peak = 0;
};

struct Cluster {
  Processor device, host;
  int node_devices = 1;  // Consecutive ranks fill a node.
  // Each rank's own, in each direction. A node's network ports are shared out among its ranks.
  Link host_link, within_node, between_nodes;

  // Refinements, each of which is left out where it is 0.
  double messages_within_node = 0, messages_between_nodes = 0;  // The bandwidth of one send to one peer.
  double hop_within_node = 0, hop_between_nodes = 0;         // Seconds for each step of a ring that has already begun.
  double node_storage_bandwidth = 0, storage_bandwidth = 0;  // Of writing, from one node and from all together.

  // For a group whose lowest and highest ranks are these, in either order.
  const Link& link_between(int rank, int other) const {
    return rank / node_devices == other / node_devices ? within_node : between_nodes;
  }
};

// Whether collectives, host copies and host kernels run beside the compute stream. On a CPU they all take the rank's
// own cores, so that their times add up.
inline bool communication_overlaps(const Cluster& cluster) { return cluster.device.kind == DeviceKind::cuda; }

// Kernels that overlap a collective lose this share of its time. 0 on a CPU.
double collective_share(const Cluster& cluster);
// In a program with any exchange, device kernels take 1 / (1 - share) as long. 0 on a CPU.
double message_share(const Cluster& cluster);
// The simulator multiplies the time of every device kernel by this: for `message_share` if the program has `messages`,
// and because a job of so many ranks keeps the pace of its slowest device. At least 1.
double compute_stretch(const Cluster& cluster, int ranks, bool messages);

// The link as a send and its receive get it.
Link message_link(const Cluster& cluster, bool between_nodes);
// The same in a communicator that may span nodes. NCCL then drives a link within a node as weakly as one between nodes.
// It is never faster than the above.
Link message_link(const Cluster& cluster, bool between_nodes, bool group_spans_nodes);

// The device memory that NCCL typically takes for a communicator of collectives, or for one of a pipeline's `messages`.
// It is beside the CUDA context, which a cluster file's `memory` leaves out, and beside the libraries' own code.
int64_t communicator_bytes(DeviceKind kind, int members, bool messages);
// The same for each peer of an all-to-all or a shift, within the rank's node. Peers on other nodes share their buffers.
int64_t all_to_all_peer_bytes(DeviceKind kind);

// One checkpoint of `bytes` in all, which `nodes` nodes write together.
double save_seconds(const Cluster& cluster, int64_t bytes, int nodes);

// Uncalibrated: a node of eight H100s, or of CPU cores.
Cluster typical_cluster(DeviceKind kind);

}  // namespace tessera
