#include "tessera/machine/cluster_file.hpp"

#include <fmt/core.h>

#include "tessera/core/error.hpp"
#include "tessera/deck/figures.hpp"

namespace tessera {
namespace {

constexpr bool required = true;
constexpr std::string_view host_bandwidth = "node.host_memory_bandwidth";

const std::vector<FigureKey>& cluster_keys() {
  using enum Dimension;
  static const std::vector<FigureKey> keys = {{"device.kind", keyword, required, {"cpu", "cuda"}},
                                              {"device.threads", count},
                                              {"device.memory", size, required},
                                              {"device.fp32_rate", rate, required},
                                              {"device.fp32_efficiency", share},
                                              {"device.bf16_rate", rate, required},
                                              {"device.bf16_efficiency", share},
                                              {"device.memory_bandwidth", bandwidth, required},
                                              {"device.memory_efficiency", share},
                                              {"device.attention_efficiency", share},
                                              {"device.attention_backward_efficiency", share},
                                              {"device.launch_latency", time},
                                              {"device.fp8_rate", rate},
                                              {"device.operand_bandwidth", bandwidth},
                                              {"device.vector_rate", rate},
                                              {"device.cache", size},
                                              {"device.cache_bandwidth", bandwidth},
                                              {"device.all_reduce_bandwidth", bandwidth},
                                              {"device.reduce_scatter_bandwidth", bandwidth},
                                              {"device.collective_share", share},
                                              {"device.message_share", share},
                                              {"device.speed_spread", share},
                                              {"node.devices", count, required},
                                              {"node.host_memory", size, required},
                                              {host_bandwidth, bandwidth},
                                              {"node.host_memory_efficiency", share},
                                              {"node.host_link_bandwidth", bandwidth, required},
                                              {"node.host_link_efficiency", share},
                                              {"node.host_link_latency", time},
                                              {"within_node.bandwidth", bandwidth, required},
                                              {"within_node.efficiency", share},
                                              {"within_node.latency", time},
                                              {"within_node.message_bandwidth", bandwidth},
                                              {"within_node.hop_latency", time},
                                              {"between_nodes.bandwidth", bandwidth, required},
                                              {"between_nodes.efficiency", share},
                                              {"between_nodes.latency", time},
                                              {"between_nodes.message_bandwidth", bandwidth},
                                              {"between_nodes.hop_latency", time},
                                              {"storage.node_bandwidth", bandwidth},
                                              {"storage.bandwidth", bandwidth}};
  return keys;
}

// Where a key's figure goes. One that data sheets give as a peak has another key for the share that is sustained.
struct Field {
  std::string_view key;
  double& value;
  std::string_view efficiency_key;
  double typical_efficiency = 1;
};

std::vector<Field> fields_of(Cluster& cluster) {
  Processor& device = cluster.device;
  return {{"device.fp32_rate", device.fp32_rate, "device.fp32_efficiency", 0.75},
          {"device.bf16_rate", device.bf16_rate, "device.bf16_efficiency", 0.7},
          {"device.memory_bandwidth", device.memory_bandwidth, "device.memory_efficiency", 0.8},
          {"device.attention_efficiency", device.attention_efficiency},
          {"device.attention_backward_efficiency", device.attention_backward_efficiency},
          {"device.launch_latency", device.launch_seconds},
          {host_bandwidth, cluster.host.memory_bandwidth, "node.host_memory_efficiency", 0.65},
          {"node.host_link_bandwidth", cluster.host_link.bandwidth, "node.host_link_efficiency", 0.8},
          {"node.host_link_latency", cluster.host_link.latency},
          {"within_node.bandwidth", cluster.within_node.bandwidth, "within_node.efficiency", 0.8},
          {"within_node.latency", cluster.within_node.latency},
          {"between_nodes.bandwidth", cluster.between_nodes.bandwidth, "between_nodes.efficiency", 0.9},
          {"between_nodes.latency", cluster.between_nodes.latency}};
}

// A file without one of these keys does without that refinement of the time model.
std::vector<Field> refinements_of(Cluster& cluster) {
  Processor& device = cluster.device;
  return {{"device.fp8_rate", device.fp8_rate},
          {"device.operand_bandwidth", device.operand_bandwidth},
          {"device.vector_rate", device.vector_rate},
          {"device.cache", device.cache_bytes},
          {"device.cache_bandwidth", device.cache_bandwidth},
          {"device.all_reduce_bandwidth", device.all_reduce_bandwidth},
          {"device.reduce_scatter_bandwidth", device.reduce_scatter_bandwidth},
          {"device.collective_share", device.collective_share},
          {"device.message_share", device.message_share},
          {"device.speed_spread", device.speed_spread},
          {"within_node.message_bandwidth", cluster.messages_within_node},
          {"between_nodes.message_bandwidth", cluster.messages_between_nodes},
          {"within_node.hop_latency", cluster.hop_within_node},
          {"between_nodes.hop_latency", cluster.hop_between_nodes},
          {"storage.node_bandwidth", cluster.node_storage_bandwidth},
          {"storage.bandwidth", cluster.storage_bandwidth}};
}

bool is_efficiency(const FigureKey& key) { return key.name.ends_with("efficiency"); }

// The file gives a whole node's host memory bandwidth, and a Cluster one rank's share.
int sharers_of(const Field& field, const Cluster& cluster) {
  return field.key == host_bandwidth ? cluster.node_devices : 1;
}

}  // namespace

ClusterFile parse_cluster_file(std::string_view text, const std::string& file) {
  const Figures figures = parse_figures(text, file, "cluster file", cluster_keys());
  const auto whole = [&](std::string_view key) { return static_cast<int64_t>(figures.at(key).value); };
  const auto kind = figures.at("device.kind").keyword == "cpu" ? DeviceKind::cpu : DeviceKind::cuda;
  Cluster cluster = typical_cluster(kind);
  cluster.node_devices = static_cast<int>(whole("node.devices"));
  for (const Field& field : fields_of(cluster)) {
    if (!figures.contains(field.key)) continue;
    const auto given = figures.find(field.efficiency_key);
    const double efficiency = given == figures.end() ? field.typical_efficiency : given->second.value;
    field.value = figures.at(field.key).value * efficiency / sharers_of(field, cluster);
  }
  const auto peak = [&](std::string_view key) { return figures.contains(key) ? figures.at(key).value : 0; };
  cluster.device.fp32_peak = peak("device.fp32_rate");
  cluster.device.bf16_peak = peak("device.bf16_rate");
  for (const Field& field : refinements_of(cluster))
    field.value = figures.contains(field.key) ? figures.at(field.key).value : 0;
  if (const bool has_size = figures.contains("device.cache"); has_size != figures.contains("device.cache_bandwidth")) {
    refuse("{}: device.cache and device.cache_bandwidth go together: give both or neither",
           figures.at(has_size ? "device.cache" : "device.cache_bandwidth").origin);
  }
  if (cluster.device.message_share >= 1) {
    refuse("{}: device.message_share must be below 1, or kernels would have no multiprocessor",
           figures.at("device.message_share").origin);
  }
  // On a CPU the host has the device's rates, except for a bandwidth that the file gives.
  if (kind == DeviceKind::cpu) {
    const double bandwidth = cluster.host.memory_bandwidth;
    cluster.host = cluster.device;
    cluster.host.memory_bandwidth = bandwidth;
  }
  return {kind,
          whole("device.memory"),
          whole("node.host_memory"),
          cluster,
          figures.at("device.kind").origin,
          figures.contains("device.threads") ? static_cast<int>(whole("device.threads")) : 1};
}

std::string format_cluster_file(const ClusterFile& contents, const std::map<std::string_view, std::string>& remarks) {
  std::map<std::string, double> values = {{"device.memory", static_cast<double>(contents.device_bytes)},
                                          {"node.host_memory", static_cast<double>(contents.node_host_bytes)}};
  if (contents.kind == DeviceKind::cpu) values.emplace("device.threads", contents.threads);
  for (const auto& figure : sustained_figures(contents.cluster)) values.insert(figure);
  std::string text;
  std::string_view section;
  for (const FigureKey& key : cluster_keys()) {
    // The rates are already the sustained ones, so their efficiencies are 1.
    if (!key.required && !is_efficiency(key) && !values.contains(std::string(key.name))) continue;
    if (key.section() != section) text += fmt::format("\n[{}]\n", section = key.section());
    const double value = values.try_emplace(std::string(key.name), 1).first->second;
    const std::string line = fmt::format("{} = {}", key.leaf(),
                                         key.dimension == Dimension::keyword ? std::string(name_of(contents.kind))
                                                                             : format_figure(value, key.dimension));
    const auto remark = remarks.find(key.name);
    text += remark == remarks.end() ? line + "\n" : fmt::format("{:<38}  # {}\n", line, remark->second);
  }
  return text;
}

std::vector<std::pair<std::string, double>> sustained_figures(const Cluster& cluster) {
  std::vector<std::pair<std::string, double>> figures = {{"node.devices", cluster.node_devices}};
  Cluster copy = cluster;
  for (const Field& field : fields_of(copy)) figures.emplace_back(field.key, field.value * sharers_of(field, cluster));
  for (const Field& field : refinements_of(copy)) {
    if (field.value > 0) figures.emplace_back(field.key, field.value);
  }
  return figures;
}

}  // namespace tessera
