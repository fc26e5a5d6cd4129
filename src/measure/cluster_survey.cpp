#include "tessera/measure/cluster_survey.hpp"

#include <algorithm>
#include <sstream>

#include "processor_rates.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/core/units.hpp"
#include "tessera/program/collective_time.hpp"

namespace tessera {
namespace {

// The typical CPU rank has two cores.
Cluster typical_for(const Target& target) {
  Cluster cluster = typical_cluster(target.kind);
  if (target.kind != DeviceKind::cpu) return cluster;
  for (double Processor::*figure :
       {&Processor::fp32_rate, &Processor::bf16_rate, &Processor::memory_bandwidth, &Processor::operand_bandwidth,
        &Processor::vector_rate, &Processor::cache_bytes, &Processor::cache_bandwidth})
    cluster.device.*figure *= target.threads / 2.0;
  cluster.host = cluster.device;
  return cluster;
}

class Surveyor {
 public:
  Surveyor(Device& device, const Job& job, Effort effort, const std::vector<int>& nodes, ClusterSurvey& found)
      : device_(device), job_(job), nodes_(nodes), meter_(device, job, effort), found_(found) {}

  void measure_rates(DType precision) {
    heartbeat("measuring the device");
    Cluster& cluster = found_.cluster;
    cluster.device = measure_device(meter_, precision, cluster.device);
    if (device_.pools_share_memory()) cluster.host = cluster.device;
  }

  // The slowest rank sets a step's pace.
  void measure_host() {
    heartbeat("measuring the host link");
    const Link in = meter_.host_link(Pool::device);
    const Link out = device_.pools_share_memory() ? in : meter_.host_link(Pool::host);
    found_.cluster.host_link = {meter_.longest(std::max(in.latency, out.latency)),
                                1e9 / meter_.longest(1e9 / std::min(in.bandwidth, out.bandwidth))};
    if (!device_.pools_share_memory()) found_.cluster.host.memory_bandwidth = measure_host_bandwidth(meter_);
  }

  void measure_links() {
    heartbeat("measuring links");
    found_.links = classify_links(measure_pairs(), nodes_);
    if (found_.links.within_node) found_.cluster.within_node = found_.links.within_node->median;
    if (found_.links.between_nodes) found_.cluster.between_nodes = found_.links.between_nodes->median;
    if (!communication_overlaps(found_.cluster)) measure_sums();
  }

 private:
  // Every rank gets them all.
  std::vector<PairLink> measure_pairs() {
    const std::unique_ptr<Communicator> communicator = device_.connect(job_);
    std::string own;
    for (const std::vector<RankPair>& round : pairing_rounds(nodes_, meter_.is_thorough())) {
      std::optional<int> peer;
      for (const auto [low, high] : round) {
        if (low == job_.rank() || high == job_.rank()) peer = low + high - job_.rank();
      }
      const std::optional<Link> link = meter_.link_to(peer, *communicator);
      if (link && job_.rank() < *peer)
        own += fmt::format("{} {} {} {}\n", job_.rank(), *peer, link->latency, link->bandwidth);
    }
    std::vector<PairLink> links;
    for (const std::string& text : job_.gather_all(own)) {
      std::istringstream fields(text);
      for (PairLink next; fields >> next.pair.low >> next.pair.high >> next.link.latency >> next.link.bandwidth;)
        links.push_back(next);
    }
    return links;
  }

  // What MPI's reductions take beyond their messages, on each node's ranks or else on all.
  void measure_sums() {
    Cluster& cluster = found_.cluster;
    const bool by_node = cluster.node_devices > 1;
    const Job group = by_node ? job_.node() : job_;
    const std::unique_ptr<Communicator> communicator = device_.connect(group);
    const Link& link = cluster.link_between(0, 1);
    const int64_t bytes = meter_.is_thorough() || link.seconds(MiB) < 1e-3 ? 2 * MiB : 256 * KiB;
    const auto bandwidth = [&](CollectiveKind kind) {
      const double beyond = meter_.collective_seconds(kind, bytes, group.size(), *communicator) -
                            collective_seconds(kind, bytes, by_node ? cluster.node_devices : job_.size(), link);
      return beyond > 0 ? static_cast<double>(bytes) / beyond : 0;
    };
    cluster.device.all_reduce_bandwidth = bandwidth(CollectiveKind::all_reduce);
    cluster.device.reduce_scatter_bandwidth = bandwidth(CollectiveKind::reduce_scatter);
  }

  Device& device_;
  const Job& job_;
  const std::vector<int>& nodes_;
  RateMeter meter_;
  ClusterSurvey& found_;
};

}  // namespace

ClusterSurvey survey_cluster(Device& device, const Job& job, const WantedFigures& wanted, Effort effort) {
  const std::vector<int> nodes = job.nodes();
  ClusterSurvey found{typical_for(device.target())};
  found.cluster.node_devices = static_cast<int>(std::ranges::count(nodes, nodes.front()));
  const bool links = wanted.links && job.size() > 1;
  if (!wanted.rates && !wanted.host_link && !links) return found;
  Surveyor surveyor(device, job, effort, nodes, found);
  if (wanted.rates) surveyor.measure_rates(*wanted.rates);
  if (wanted.host_link) surveyor.measure_host();
  if (links) surveyor.measure_links();
  return found;
}

Cluster measure_cluster(Device& device, const Job& job, const WantedFigures& wanted) {
  const ClusterSurvey survey = survey_cluster(device, job, wanted, Effort::quick);
  // A quick measurement of one host's links is too noisy to justify a warning.
  if (survey.links.between_nodes) std::ranges::for_each(survey.links.warnings, warn);
  return survey.cluster;
}

}  // namespace tessera
