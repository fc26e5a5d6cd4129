#include "history.hpp"

#include <algorithm>
#include <cmath>

#include "tessera/rundir/metrics_table.hpp"

namespace tessera::report {
namespace {

constexpr double largest_value = 1e100;  // Sums and ranges of such values stay finite.

void read_metrics(const std::filesystem::path& file, History& history) {
  const MetricsTable table = read_metrics_table(file);
  history.damaged_lines = std::ssize(table.damaged_lines);
  if (table.rows.empty()) return;
  history.first_step = table.rows.front().step;
  history.last_step = table.rows.back().step;
  const auto column = [&](std::string_view name, Series& series) {
    return std::pair(std::ranges::find(metrics_columns, name) - metrics_columns.begin(), &series);
  };
  std::vector columns = {column("loss", history.loss),
                         column("validation_loss", history.validation_loss),
                         column("accuracy", history.accuracy),
                         column("validation_accuracy", history.validation_accuracy),
                         column("grad_norm", history.grad_norm),
                         column("learning_rate", history.learning_rate),
                         column("samples_per_second", history.samples_per_second),
                         column("tokens_per_second", history.tokens_per_second),
                         column("tokens_seen", history.tokens_seen),
                         column("margin", history.margin),
                         column("validation_margin", history.validation_margin),
                         column("z_loss", history.z_loss),
                         column("balance_loss", history.balance_loss),
                         column("expert_load", history.expert_load)};
  constexpr size_t most_entries_drawn = 64;
  history.validation_losses.resize(std::min(table.entries, most_entries_drawn));
  for (int64_t entry = 0; entry < std::ssize(history.validation_losses); ++entry)
    columns.emplace_back(std::ssize(metrics_columns) + entry, &history.validation_losses[entry]);
  for (const MetricsRow& row : table.rows) {
    const auto values = row.values();
    for (const auto& [index, series] : columns) {
      const std::optional<double> value = values.at(index);
      if (value && std::abs(*value) <= largest_value) series->push_back({static_cast<double>(row.step), *value});
    }
  }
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
