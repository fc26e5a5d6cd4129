#include "job_marker.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>
#include <iterator>
#include <sstream>

#include "tessera/core/error.hpp"
#include "tessera/core/random.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

std::string first_line(const fs::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

struct ProcessStatus {
  bool ended;         // But not yet waited for.
  std::string start;  // Tells it from a later process with the same number.
};

std::optional<ProcessStatus> status_of(const std::string& process) {
  constexpr size_t start_field = 19;  // Counted from the end of the command's name, which may hold anything.
  const std::string line = first_line(fmt::format("/proc/{}/stat", process));
  std::istringstream rest(line.substr(line.rfind(')') + 1));
  const std::vector<std::string> fields(std::istream_iterator<std::string>(rest), {});
  if (fields.size() <= start_field) return std::nullopt;
  return ProcessStatus{fields[0] == "Z" || fields[0] == "X", fields[start_field]};
}

bool is_number(const std::string& text, size_t most_digits) {
  return !text.empty() && text.size() <= most_digits && text.find_first_not_of("0123456789") == std::string::npos;
}

}  // namespace

JobMarker JobMarker::own() {
  std::array<char, 65> host{};
  gethostname(host.data(), host.size() - 1);
  std::error_code error;
  const std::string system = fmt::format("{} {} {}", host.data(), first_line("/proc/sys/kernel/random/boot_id"),
                                         fs::read_symlink("/proc/self/ns/pid", error).string());
  const std::optional<ProcessStatus> status = status_of("self");
  return {fmt::format("{:016x}", random_key(0, system)), std::to_string(getpid()), status ? status->start : "0",
          host.data()};
}

std::vector<JobMarker> JobMarker::all_in(const fs::path& directory) {
  std::error_code error;
  const fs::directory_iterator entries(directory, error);
  if (error) refuse("{}: cannot be listed: {}", directory.string(), error.message());
  std::vector<JobMarker> markers;
  for (const fs::directory_entry& entry : entries) {
    std::istringstream parts(entry.path().filename().string());
    std::string word;
    JobMarker marker;
    for (std::string* part : {&word, &marker.system, &marker.process, &marker.start}) std::getline(parts, *part, '.');
    std::getline(parts, marker.host);
    const bool ours = marker.system.size() == 16 && is_number(marker.process, 9) && is_number(marker.start, 20);
    if (ours && marker.name() == entry.path().filename()) markers.push_back(marker);
  }
  return markers;
}

std::string JobMarker::name() const { return fmt::format("running.{}.{}.{}.{}", system, process, start, host); }

std::optional<bool> JobMarker::process_lives() const {
  if (system != own().system) return std::nullopt;
  if (const std::optional<ProcessStatus> status = status_of(process)) return !status->ended && status->start == start;
  // A site may hide other users' processes.
  if (kill(std::stoi(process), 0) != 0 && errno == ESRCH) return false;
  return std::nullopt;
}

std::optional<std::chrono::nanoseconds> fresh_modification_time(const fs::path& file) {
  if (const int descriptor = open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); descriptor >= 0) close(descriptor);
  struct stat status {};
  if (stat(file.c_str(), &status) != 0) return std::nullopt;
  return std::chrono::seconds(status.st_mtim.tv_sec) + std::chrono::nanoseconds(status.st_mtim.tv_nsec);
}

}  // namespace tessera
