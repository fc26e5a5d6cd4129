#include "run.hpp"

#include "field.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/json.hpp"
#include "tessera/core/log.hpp"
#include "tessera/storage/files.hpp"

namespace tessera::report {
namespace {

namespace fs = std::filesystem;

// Empty if the file is absent or damaged.
template <class Contents, class Read>
Contents read_if_sound(const fs::path& directory, const std::string& name, std::vector<std::string>& faults,
                       const Read& read) {
  if (std::error_code ignored; !fs::exists(directory / name, ignored)) return {};
  try {
    return read(directory / name);
  } catch (const Error& error) {
    const std::string_view cause = std::string_view(error.what()).substr((directory / name).string().size());
    faults.push_back(fmt::format("{}{}; the report leaves it out", name, cause));
    return {};
  }
}

nlohmann::json read_document(const fs::path& directory, const std::string& name, std::vector<std::string>& faults) {
  return read_if_sound<nlohmann::json>(
      directory, name, faults, [](const fs::path& file) { return parse_json_object(read_file(file), file.string()); });
}

std::optional<ChannelRecord> read_channels(const fs::path& directory, const Privacy& privacy,
                                           std::vector<std::string>& faults) {
  auto record =
      read_if_sound<std::optional<ChannelRecord>>(directory, channel_record_name, faults, read_channel_record);
  if (!record) return record;
  // A dataset's name looks like a path, but says nothing of where its file lies.
  for (ChannelError& channel : record->channels) channel.dataset = privacy.without_users(channel.dataset);
  return record;
}

}  // namespace

fs::path full_path_of_run(const fs::path& directory) {
  std::error_code error;
  fs::path full = fs::canonical(directory, error);
  if (error) refuse("{}: {}; name the run.directory of a run", directory.string(), error.message());
  return full;
}

Run read_run(const fs::path& directory, const Privacy& privacy) {
  Run run;
  std::error_code ignored;
  std::vector<std::string> faults;
  run.name = privacy.cleaned(full_path_of_run(directory).filename());
  run.summary = read_document(directory, "summary.json", faults);
  privacy.clean(run.summary);
  const Field summary(run.summary);
  // A job that failed while it started has left only a summary.
  if (!fs::exists(directory / "metrics.csv", ignored) && !(summary["status"] && summary["cause"])) {
    refuse("{}: has no metrics.csv, which a job writes before its first step{}; name the run.directory of a run",
           directory.string(), faults.empty() ? "" : ", and its summary.json is damaged");
  }
  run.status = summary ? summary["status"].text() : "status unknown";
  run.cause = summary["cause"].text();
  if (!fs::exists(directory / "summary.json", ignored)) {
    run.status = "no summary yet";
    run.cause = "A job is under way, or was killed before it could write one.";
  }
  run.channels = read_channels(directory, privacy, faults);
  run.history = read_history(directory);
  for (JobStart& job : run.history.jobs) job.started = privacy.cleaned(job.started);
  for (const auto& [name, lines] :
       {std::pair("metrics.csv", run.history.damaged_lines), std::pair("jobs.csv", run.history.damaged_jobs)}) {
    if (lines == 0) continue;
    faults.push_back(fmt::format("{}: {} line(s) are damaged or misnumbered; the report leaves that out", name, lines));
  }
  run.plan = read_document(directory, "plan.json", faults);
  privacy.clean(run.plan);
  run.deck = read_stored_deck(directory, privacy, faults);
  // What the report leaves out is said both at the terminal and on the page.
  for (const std::string& fault : faults) {
    warn((directory / fault).string());
    run.omissions.push_back(privacy.cleaned(fault));
  }
  return run;
}

}  // namespace tessera::report
