#include "tessera/rundir/job_list.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "tessera/core/log.hpp"
#include "tessera/storage/csv_reader.hpp"
#include "tessera/storage/files.hpp"

namespace tessera {
namespace {

constexpr std::array<std::string_view, 3> job_columns = {"after_step", "started", "ranks"};

bool is_job_list(const std::filesystem::path& file) {
  return CsvReader(read_file(file), job_columns).columns_found() > 0;
}

// A spreadsheet may have written the time in words, with commas.
std::string as_cell(const std::string& text) {
  if (text.find_first_of(",\"") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

}  // namespace

const OutputKind job_list_output{"a list of a run's jobs", is_job_list};

JobList read_job_list(const std::filesystem::path& file) {
  if (std::error_code ignored; !std::filesystem::is_regular_file(file, ignored)) return {};
  CsvReader csv(read_file(file), job_columns);
  JobList list;
  while (csv.advance()) {
    const std::optional<int64_t> step = whole_number(csv.cell(0)), ranks = whole_number(csv.cell(2));
    if (step && (ranks || !csv.cell(1).empty())) {
      if (!ranks && !csv.cell(2).empty()) ++list.damaged_lines;
      list.jobs.push_back({*step, std::string(csv.cell(1)), ranks ? std::to_string(*ranks) : ""});
    } else {
      ++list.damaged_lines;
    }
  }
  list.has_other_text = csv.has_other_text();
  return list;
}

void add_to_job_list(const std::filesystem::path& file, const JobStart& job) {
  JobList list = read_job_list(file);
  if (list.damaged_lines > 0 || list.has_other_text) {
    warn(fmt::format("{}: left out what is not a job's row; the file as it was is in {}", file.string(),
                     keep_copy(file, "old")));
  }
  list.jobs.push_back(job);
  std::string text = fmt::format("{}\n", fmt::join(job_columns, ","));
  for (const JobStart& each : list.jobs) {
    text += fmt::format("{},{},{}\n", each.after_step, as_cell(each.started), each.ranks);
  }
  write_file_atomically(output_target(file), text);
}

}  // namespace tessera
