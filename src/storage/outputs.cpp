#include "tessera/storage/outputs.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "tessera/core/error.hpp"
#include "tessera/core/json.hpp"
#include "tessera/storage/files.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// The file may be a checkpoint or a corpus, so no more of it is read than is needed.
std::string first_bytes(const fs::path& path) {
  const File file(path, File::Mode::read);
  std::string text(std::min(file.size(), KiB), '\0');
  file.read(0, std::as_writable_bytes(std::span(text)));
  return text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text;
}

bool is_json_with(const fs::path& file, std::initializer_list<const char*> keys) {
  if (first_bytes(file).find('{') == std::string::npos) return false;
  const nlohmann::json document = parse_json_object(read_file(file, 256 * MiB), "");
  return std::ranges::all_of(keys, [&](const char* key) { return document.contains(key); });
}

bool is_plan(const fs::path& file) { return is_json_with(file, {"format_version", "made_for", "mesh"}); }

bool is_summary(const fs::path& file) {
  if (is_json_with(file, {"status", "cause", "step", "step_seconds", "offload_bytes_per_step"})) return true;
  // The short summary of a job that stalled, or failed as it started.
  nlohmann::json brief = parse_json_object(read_file(file, MiB), "");
  return brief.size() == 3 && brief.contains("cause") && brief.contains("step") && brief["status"] == "failed";
}

// Other programs write Chrome traces too, but do not begin them so.
bool is_trace(const fs::path& file) {
  const std::string text = first_bytes(file);
  return text.starts_with(R"({"displayTimeUnit": "ms", "traceEvents": [)") &&
         text.find(R"({"args":{"name":"rank )") != std::string::npos;
}

bool is_profile(const fs::path& file) { return first_bytes(file).starts_with("# Measured by `tessera profile`"); }

bool is_report(const fs::path& file) {
  return first_bytes(file).starts_with("<!DOCTYPE html>") &&
         read_file(file, 256 * MiB).find("<footer>Written by Tessera ") != std::string::npos;
}

// Whether the log is redirected to this file. The shell has emptied it, so its contents cannot show that.
bool takes_the_log(const fs::path& file) {
  struct stat named {
  }, stream{};
  return stat(file.c_str(), &named) == 0 && std::ranges::any_of(std::array{STDOUT_FILENO, STDERR_FILENO}, [&](int log) {
           return fstat(log, &stream) == 0 && stream.st_dev == named.st_dev && stream.st_ino == named.st_ino;
         });
}

void require_room_for(const fs::path& path, const OutputKind& kind) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (fs::is_directory(status)) refuse("{}: is a directory, not a file; name the file to write", path.string());
  if (fs::exists(status) && !fs::is_regular_file(status)) {
    refuse("{}: is not a regular file; name the file to write", path.string());
  }
  if (takes_the_log(path)) refuse("{}: takes this command's own messages; name another file", path.string());
  if (path.string().ends_with(partial_path("").string())) {
    refuse("{}: names that end so are for files that are still being written; name another file", path.string());
  }
  if (is_foreign(path, kind)) {
    refuse("{} holds something other than {}, which this output would replace; name another file, or remove it",
           path.string(), kind.noun);
  }
  const fs::path target = output_target(path);
  if (fs::exists(status)) File(target, File::Mode::update).size();
  const fs::path folder = target.has_parent_path() ? target.parent_path() : ".";
  if (access((folder / ".").c_str(), W_OK) != 0) {
    refuse("{}: cannot be written: {}", path.string(), std::generic_category().message(errno));
  }
  fs::remove(partial_path(target), error);
  fs::remove(File(partial_path(target), File::Mode::create).path(), error);
}

}  // namespace

const OutputKind plan_output{"a plan of Tessera's", is_plan};
const OutputKind trace_output{"a trace of Tessera's", is_trace};
const OutputKind profile_output{"a cluster file from `tessera profile`", is_profile};
const OutputKind report_output{"a report of Tessera's", is_report};
const OutputKind summary_output{"a job's summary", is_summary};

fs::path output_target(const fs::path& path) {
  constexpr int most_links = 40;
  fs::path target = path;
  std::error_code error;
  for (int links = 0; fs::is_symlink(target, error); ++links) {
    if (links == most_links) refuse("{}: is a link that leads in a circle", path.string());
    target = target.parent_path() / fs::read_symlink(target, error);
  }
  return target;
}

bool is_foreign(const fs::path& path, const OutputKind& kind) {
  std::error_code error;
  if (!fs::exists(path, error)) return false;
  if (!fs::is_regular_file(path, error)) return true;
  try {
    return fs::file_size(path, error) != 0 && !kind.recognises(path);
  } catch (const Error&) {
    return true;
  }
}

void require_output(const fs::path& path, const OutputKind& kind, std::string_view origin) {
  if (path.empty()) refuse("{} is empty; name the file to write", origin);
  try {
    require_room_for(path, kind);
  } catch (const Error& error) {
    refuse("{}: {}", origin, error.what());
  }
}

void write_output(const fs::path& path, const OutputKind& kind, std::string_view origin, std::string_view text) {
  require_output(path, kind, origin);
  try {
    write_file_atomically(output_target(path), text);
  } catch (const Error& error) {
    throw Error(error.status(), fmt::format("{}: {}", origin, error.what()));
  }
}

}  // namespace tessera
