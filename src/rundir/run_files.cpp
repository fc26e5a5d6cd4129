#include "tessera/rundir/run_files.hpp"

#include <algorithm>
#include <array>

#include "tessera/core/error.hpp"
#include "tessera/core/log.hpp"
#include "tessera/rundir/channel_record.hpp"
#include "tessera/rundir/job_list.hpp"
#include "tessera/rundir/metrics.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

bool has_checkpoints(const fs::path& directory) {
  std::error_code ignored;
  return std::ranges::any_of(fs::directory_iterator(directory / "checkpoints", ignored), [](const auto& entry) {
    return entry.path().filename().string().starts_with("step-") && entry.path().extension() == ".h5";
  });
}

}  // namespace

void require_run_names(const fs::path& directory) {
  // A chain of jobs should not end for a damaged summary, so there `make_way` takes over.
  if (has_own_metrics(directory / "metrics.csv") || has_checkpoints(directory)) return;
  for (const auto& [name, kind] : {std::pair("plan.json", plan_output), std::pair("jobs.csv", job_list_output),
                                   std::pair("summary.json", summary_output)}) {
    if (!is_foreign(directory / name, kind)) continue;
    refuse("{} holds something other than {}, and the run would replace it; move it away, or set another run.directory",
           (directory / name).string(), kind.noun);
  }
}

void make_way(const fs::path& file, const OutputKind& kind) {
  if (!is_foreign(file, kind)) return;
  warn(fmt::format("{} holds something other than {}, so it is now {}", file.string(), kind.noun,
                   set_aside(file, "old")));
}

bool is_run_name(const fs::path& path, const fs::path& directory) {
  constexpr std::array names = {"metrics.csv", "jobs.csv", "plan.json", "summary.json", channel_record_name,
                                "report.html", "STOP",     "SAVE",      "checkpoints"};
  std::error_code ignored;
  const auto real = [&](const fs::path& name) {
    return fs::weakly_canonical(fs::absolute(output_target(name)), ignored);
  };
  const fs::path file = real(path);
  if (file.parent_path() == real(directory / "checkpoints") && file.filename().string().starts_with("step-"))
    return true;
  return std::ranges::any_of(names, [&](const char* name) { return file == real(directory / name); });
}

}  // namespace tessera
