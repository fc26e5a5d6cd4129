#include "tessera/measure/profile.hpp"

#include <set>

#include "tessera/core/log.hpp"
#include "tessera/core/version.hpp"
#include "tessera/deck/figures.hpp"
#include "tessera/device/local_device.hpp"
#include "tessera/measure/cluster_survey.hpp"

namespace tessera {
namespace {

using Remarks = std::map<std::string_view, std::string>;

std::string bandwidth_text(double value) { return format_figure(value, Dimension::bandwidth); }

std::string link_text(const Link& link) {
  return fmt::format("{}, latency {}", bandwidth_text(link.bandwidth), format_figure(link.latency, Dimension::time));
}

void show(std::string_view what, std::string_view result) { note(fmt::format("{:<18}{}", what, result)); }

void show_rates(const Cluster& cluster) {
  const Processor& device = cluster.device;
  show("fp32 products", format_figure(device.fp32_rate, Dimension::rate));
  show("bf16 products", format_figure(device.bf16_rate, Dimension::rate));
  if (device.fp8_rate > 0) show("fp8 products", format_figure(device.fp8_rate, Dimension::rate));
  if (device.operand_bandwidth > 0) show("their operands", bandwidth_text(device.operand_bandwidth));
  show("attention", fmt::format("{:.0f}% of that forward, {:.0f}% backward", 100 * device.attention_efficiency,
                                100 * device.attention_backward_efficiency));
  show("device memory", bandwidth_text(device.memory_bandwidth));
  show("host memory", bandwidth_text(cluster.node_devices * cluster.host.memory_bandwidth) + " a node");
  show("host link", link_text(cluster.host_link));
}

struct LinkNames {
  std::string_view where, bandwidth_key, latency_key, message_key, why_unmeasured;
};

void show_link(const Link& link, const std::optional<LinkClass>& measured, const LinkNames& names, Remarks& remarks) {
  if (!measured) {
    const std::string remark = fmt::format("typical, not measured: {}", names.why_unmeasured);
    for (const std::string_view key : {names.bandwidth_key, names.latency_key, names.message_key})
      remarks[key] = remark;
    return show(names.where, fmt::format("{} ({})", link_text(link), remark));
  }
  remarks[names.bandwidth_key] = "in a large all-gather";
  remarks[names.message_key] =
      fmt::format("median of {} pair(s), from {} to {}", measured->pairs,
                  bandwidth_text(measured->slowest.link.bandwidth), bandwidth_text(measured->fastest.link.bandwidth));
  show(names.where, link_text(link));
  show("  its messages",
       fmt::format("{} ({})", bandwidth_text(measured->median.bandwidth), remarks[names.message_key]));
}

}  // namespace

std::string profile_allocation(Device& device, const Job& job) {
  const Target target = device.target();
  // Before libraries and the meter's buffers take some.
  const int64_t free = job.minimum(device.available_bytes()), free_on_host = job.minimum(device.available_host_bytes());
  const DType usual = target.kind == DeviceKind::cuda ? DType::bf16 : DType::f32;
  auto [cluster, links, stalled] = survey_cluster(device, job, {usual, true, true}, Effort::thorough);
  if (stalled) links.warnings.emplace_back(stall_warning);

  Remarks remarks = {
      {"device.memory", "what was free for one rank"},        {"device.collective_share", "typical, not measured"},
      {"device.message_share", "typical, not measured"},      {"within_node.hop_latency", "typical, not measured"},
      {"between_nodes.hop_latency", "typical, not measured"}, {"node.devices", "the ranks on the first node"},
      {"node.host_memory", "what was free for those ranks"}};
  show_rates(cluster);
  show_link(cluster.within_node, links.within_node,
            {"within a node", "within_node.bandwidth", "within_node.latency", "within_node.message_bandwidth",
             "no node had two ranks"},
            remarks);
  show_link(cluster.between_nodes, links.between_nodes,
            {"between nodes", "between_nodes.bandwidth", "between_nodes.latency", "between_nodes.message_bandwidth",
             "the job had one node"},
            remarks);
  const std::vector<int> nodes = job.nodes();
  std::string text = fmt::format(
      "# Measured by `tessera profile` {} on {} rank(s) on {} node(s): {}.\n"
      "# The rates are sustained ones, with all ranks at work, so their efficiencies are 1.\n",
      version, job.size(), std::set(nodes.begin(), nodes.end()).size(), device.description());
  for (const std::string& warning : links.warnings) {
    warn(warning);
    text += fmt::format("# Warning: {}.\n", warning);
  }
  return text + format_cluster_file({.kind = target.kind,
                                     .device_bytes = free,
                                     .node_host_bytes = cluster.node_devices * free_on_host,
                                     .cluster = cluster,
                                     .threads = target.threads},
                                    remarks);
}

ClusterFile local_cluster_file(int ranks, std::optional<int> threads, std::optional<DType> measured) {
  const Job& job = Job::world();
  const std::unique_ptr<Device> device = open_local_device(ranks, threads, job);
  const int64_t free = device->available_bytes();
  Cluster cluster = measure_cluster(*device, job, {.rates = measured, .host_link = measured.has_value()});
  cluster.node_devices = ranks;
  return {DeviceKind::cpu, free / ranks, free, cluster, "this host", device->target().threads};
}

}  // namespace tessera
