#include "tessera/measure/cluster_survey.hpp"

#include <algorithm>
#include <cmath>
#include <map>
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

// The ranks that one class of link joins: those of a node, or those with the same seat in each node. NCCL drives every
// link of a communicator as weakly as its weakest, so each class needs a communicator of its own.
struct LinkGroup {
  bool between_nodes = false;
  std::vector<int> ranks;  // Of this rank's group, ascending.
  Membership member;
  std::unique_ptr<Communicator> communicator;  // Null for a rank that is alone.

  int position_of(int rank) const { return static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin()); }
};

std::vector<int> seats_of(const std::vector<int>& nodes) {
  std::map<int, int> taken;
  std::vector<int> seats;
  seats.reserve(nodes.size());
  for (const int node : nodes) seats.push_back(taken[node]++);
  return seats;
}

class Surveyor {
 public:
  Surveyor(Device& device, const Job& job, Effort effort, const std::vector<int>& nodes, ClusterSurvey& found)
      : device_(device), job_(job), nodes_(nodes), meter_(device, job, effort), found_(found) {}

  void measure_rates(DType precision) {
    heartbeat("measuring the device");
    Cluster& cluster = found_.cluster;
    const DeviceRates rates = measure_device(meter_, precision, cluster.device);
    cluster.device = rates.processor;
    found_.stalled = rates.stalled;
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
    Cluster& cluster = found_.cluster;
    std::string pairs = measure_pairs(join(nodes_, false, CommunicatorUse::pipeline_messages));
    pairs += measure_pairs(join(seats_of(nodes_), true, CommunicatorUse::pipeline_messages));
    const LinkGroup node = join(nodes_, false, CommunicatorUse::collectives),
                    seat = join(seats_of(nodes_), true, CommunicatorUse::collectives);
    found_.links = classify_links(share_pairs(pairs), nodes_);
    if (const std::optional<LinkClass>& within = found_.links.within_node) {
      cluster.within_node = measure_gathers(node, within->median.latency);
      cluster.messages_within_node = within->median.bandwidth;
    }
    if (const std::optional<LinkClass>& between = found_.links.between_nodes) {
      cluster.between_nodes = measure_gathers(seat, between->median.latency);
      cluster.messages_between_nodes = between->median.bandwidth;
    }
    if (communication_overlaps(cluster)) return;
    if (found_.links.within_node && cluster.within_node.latency > stalled_meeting_seconds)
      return allow_for_stalled_links();
    measure_sums();
  }

 private:
  // The sums keep their typical rates.
  void allow_for_stalled_links() {
    Cluster& cluster = found_.cluster;
    const Link typical = typical_cluster(DeviceKind::cpu).within_node;
    cluster.within_node = {typical.latency, rate_despite_stalls(cluster.within_node.bandwidth, typical.bandwidth)};
    cluster.messages_within_node = rate_despite_stalls(cluster.messages_within_node, typical.bandwidth);
    found_.stalled = true;
  }

  LinkGroup join(const std::vector<int>& colours, bool between_nodes, CommunicatorUse use) {
    const Job part = job_.split(colours[job_.rank()], job_.rank());
    LinkGroup group{.between_nodes = between_nodes, .member = {.position = part.rank(), .size = part.size()}};
    for (int rank = 0; rank < job_.size(); ++rank) {
      if (colours[rank] == colours[job_.rank()]) group.ranks.push_back(rank);
    }
    if (part.size() > 1) group.communicator = device_.connect(part, use);
    return group;
  }

  // The ring's formula, solved for the bandwidth. The slowest group sets a step's pace.
  Link measure_gathers(const LinkGroup& group, double latency) {
    const auto [bytes, seconds] = meter_.large_gather(group.member, group.communicator.get());
    const int members = group.member.size;
    const Spread spread = group.between_nodes ? Spread{members, members, 1} : Spread{members, 1, members};
    Cluster unbounded = found_.cluster;
    (group.between_nodes ? unbounded.between_nodes : unbounded.within_node) = {latency, INFINITY};
    const double waiting = collective_cost(CollectiveKind::all_gather, bytes, spread, unbounded).seconds;
    const double moved = collective_seconds(CollectiveKind::all_gather, bytes, members, Link{0, 1});
    const double seconds_a_gigabyte = moved > 0 ? 1e9 * std::max(seconds - waiting, seconds / 2) / moved : 0;
    return {latency, 1e9 / meter_.longest(seconds_a_gigabyte)};
  }

  // As text, and only those pairs in which this rank is the lower.
  std::string measure_pairs(const LinkGroup& group) {
    std::string own;
    const Stopwatch watch;
    for (const std::vector<RankPair>& round : pairing_rounds(nodes_, meter_.is_thorough())) {
      if ((nodes_[round.front().low] != nodes_[round.front().high]) != group.between_nodes) continue;
      std::optional<int> peer;
      for (const auto [low, high] : round) {
        if (low == job_.rank() || high == job_.rank()) peer = group.position_of(low + high - job_.rank());
      }
      const std::optional<Link> link = meter_.link_to(peer, group.communicator.get());
      if (link && group.member.position < *peer)
        own += fmt::format("{} {} {} {}\n", job_.rank(), group.ranks[*peer], link->latency, link->bandwidth);
      if (meter_.out_of_time(watch)) break;
    }
    return own;
  }

  // Every rank gets them all.
  std::vector<PairLink> share_pairs(const std::string& own) const {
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
    const std::unique_ptr<Communicator> communicator = device_.connect(group, CommunicatorUse::collectives);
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
  if (survey.stalled) warn(stall_warning);
  return survey.cluster;
}

}  // namespace tessera
