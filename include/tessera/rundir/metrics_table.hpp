#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Reads metrics.csv, for a job and for the report, whatever has happened to it.
namespace tessera {

// New ones are only ever added at the end. They are followed by validation_loss_1 and so on, if the validation data has
// several entries.
inline constexpr auto metrics_columns = std::to_array<std::string_view>(
    {"step", "loss", "grad_norm", "learning_rate", "step_seconds", "samples_per_second", "validation_loss",
     "tokens_per_second", "scored_targets", "accuracy", "validation_accuracy", "tokens_seen", "margin",
     "validation_margin", "z_loss", "balance_loss", "expert_load"});

std::vector<std::string> metrics_column_names(size_t entries);
// The first line, with its end.
std::string metrics_header(size_t entries = 0);

struct MetricsRow {
  int64_t step = 0;
  int64_t line_number = 0;
  std::string text;  // As a job writes it, without the line's end.

  std::vector<std::optional<double>> values() const;
};

struct MetricsTable {
  std::vector<MetricsRow> rows;        // The sound ones, each step once and in ascending order.
  std::vector<int64_t> damaged_lines;  // In ascending order. Of a line with one bad cell, the rest is a row.
  bool torn = false;                   // It ends with the start of the next row, as while that is being written.
  bool has_other_text = false;         // Such as titles, notes and other columns.
  bool respelt = false;                // Some numbers were in a spreadsheet's format.
  int columns_found = 0;               // 0 if there is no header.
  size_t entries = 0;                  // The columns for validation entries that each row has.
};

// An absent file has no rows. Refuses one whose header does not name `step` and two more of the columns.
MetricsTable read_metrics_table(const std::filesystem::path& file);

[[noreturn]] void refuse_foreign_metrics(const std::filesystem::path& file);

}  // namespace tessera
