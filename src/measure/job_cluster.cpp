#include "tessera/measure/job_cluster.hpp"

#include "tessera/core/log.hpp"
#include "tessera/measure/profile.hpp"
#include "tessera/storage/files.hpp"

namespace tessera {
namespace {

std::string cluster_text(const std::filesystem::path& path, const std::string& origin) {
  try {
    return read_file(path, MiB);
  } catch (const Error& error) {
    refuse("{}: parallel.cluster: {}. To do without a file, set it to auto", origin, error.what());
  }
}

}  // namespace

ClusterFile read_cluster_file(const std::filesystem::path& path, const std::string& origin) {
  return parse_cluster_file(cluster_text(path, origin), path.string());
}

std::optional<Cluster> cluster_of_job(const RunSetup& setup, DeviceKind kind, const Job& job) {
  const auto& path = setup.settings.parallel.cluster;
  if (!path) return std::nullopt;
  // Each rank lowers the plan, so all must see the same text, even if the file is being replaced.
  std::string text;
  job.on_first_rank([&] { text = cluster_text(*path, setup.deck.origin("parallel.cluster")); });
  job.broadcast(text);
  ClusterFile file;
  job.agree([&] {
    file = parse_cluster_file(text, path->string());
    if (file.kind == kind) return;
    refuse(
        "{}: device.kind is {}, but this job runs on {}. Write a file for this allocation with `tessera profile`, or "
        "set parallel.cluster=auto",
        file.kind_origin, name_of(file.kind), name_of(kind));
  });
  note(fmt::format("cluster rates from {}", path->string()));
  return file.cluster;
}

}  // namespace tessera
