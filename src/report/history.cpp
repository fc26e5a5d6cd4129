#include "history.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "tessera/rundir/metrics_table.hpp"
#include "tessera/storage/csv_reader.hpp"
#include "tessera/storage/files.hpp"

namespace tessera::report {
namespace {

constexpr double largest_value = 1e100;  // Sums and ranges of such values stay finite.

// Those that only some runs have. The table has already chosen the sound rows.
void read_further_columns(const std::filesystem::path& file, const MetricsTable& table, History& history) {
  constexpr size_t most_validation_entries = 64;
  std::vector<std::pair<std::string, Series*>> further = {{"tokens_seen", &history.tokens_seen},
                                                          {"margin", &history.margin},
                                                          {"validation_margin", &history.validation_margin},
                                                          {"z_loss", &history.z_loss}};
  history.validation_losses.resize(most_validation_entries);
  for (size_t entry = 0; entry < most_validation_entries; ++entry) {
    further.emplace_back(fmt::format("validation_loss_{}", entry + 1), &history.validation_losses[entry]);
  }
  // The reader knows the header by the usual columns.
  std::vector<std::string_view> names(metrics_columns.begin(), metrics_columns.end());
  for (const auto& column : further) names.emplace_back(column.first);
  CsvReader csv(read_file(file, 16 * GiB), names);
  std::vector<std::pair<size_t, Series*>> present;
  for (size_t index = metrics_columns.size(); index < names.size() && csv.columns_found() > 0; ++index) {
    if (csv.has_column(index)) present.emplace_back(index, further[index - metrics_columns.size()].second);
  }
  // A line without its end may stop in the middle of its last number.
  while (!present.empty() && csv.advance() && csv.line_is_ended()) {
    const auto row = std::ranges::lower_bound(table.rows, whole_number(csv.cell(0)).value_or(0), {}, &MetricsRow::step);
    if (row == table.rows.end() || row->line_number != csv.line_number()) continue;
    for (const auto& [index, series] : present) {
      const std::string_view cell = csv.cell(index);
      const char mark = csv.separator() != ',' && cell.find('.') == std::string_view::npos ? ',' : '.';
      const std::optional<double> value = plain_number(respell_number(cell, mark).value_or(""));
      if (value && std::abs(*value) <= largest_value) series->push_back({static_cast<double>(row->step), *value});
    }
  }
  for (const auto& column : present) std::ranges::sort(*column.second, {}, &Point::step);
  std::vector<Series>& losses = history.validation_losses;
  while (!losses.empty() && losses.back().empty()) losses.pop_back();
}

void read_metrics(const std::filesystem::path& file, History& history) {
  const MetricsTable table = read_metrics_table(file);
  history.damaged_lines = std::ssize(table.damaged_lines);
  if (table.rows.empty()) return;
  history.first_step = table.rows.front().step;
  history.last_step = table.rows.back().step;
  const auto column = [&](std::string_view name, Series& series) {
    return std::pair(std::ranges::find(metrics_columns, name) - metrics_columns.begin(), &series);
  };
  const std::array columns = {column("loss", history.loss),
                              column("validation_loss", history.validation_loss),
                              column("accuracy", history.accuracy),
                              column("validation_accuracy", history.validation_accuracy),
                              column("grad_norm", history.grad_norm),
                              column("learning_rate", history.learning_rate),
                              column("samples_per_second", history.samples_per_second),
                              column("tokens_per_second", history.tokens_per_second)};
  for (const MetricsRow& row : table.rows) {
    const auto values = row.values();
    for (const auto& [index, series] : columns) {
      const std::optional<double> value = values.at(index);
      if (value && std::abs(*value) <= largest_value) series->push_back({static_cast<double>(row.step), *value});
    }
  }
  read_further_columns(file, table, history);
}

void read_jobs(const std::filesystem::path& file, History& history) {
  const JobList list = read_job_list(file);
  history.damaged_jobs = list.damaged_lines;
  for (const JobStart& job : list.jobs) {
    // A job that went back to an earlier checkpoint replaced the steps of those that began after it.
    while (!history.jobs.empty() && history.jobs.back().after_step > job.after_step) history.jobs.pop_back();
    history.jobs.push_back(job);
  }
}

}  // namespace

History read_history(const std::filesystem::path& directory) {
  History history;
  read_metrics(directory / "metrics.csv", history);
  read_jobs(directory / "jobs.csv", history);
  return history;
}

}  // namespace tessera::report
