#include "tessera/rundir/metrics_table.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>

#include "tessera/core/error.hpp"
#include "tessera/storage/csv_reader.hpp"
#include "tessera/storage/files.hpp"

namespace tessera {
namespace {

constexpr size_t scored_targets_column = 8;
constexpr std::array<size_t, 6> columns_always_filled = {1, 2, 3, 4, 5, scored_targets_column};

// A cell such as "1,234" is ambiguous, so the other cells of its row decide.
char decimal_mark_of(const CsvReader& csv, size_t columns) {
  bool commas = false, points = false;
  for (size_t column = 0; column < columns; ++column) {
    const std::string_view cell = csv.cell(column);
    points = points || cell.find('.') != std::string_view::npos;
    if (cell.find(',') == std::string_view::npos) continue;
    if (!respell_number(cell, '.') && respell_number(cell, ',')) return ',';
    commas = true;
  }
  return commas && !points && csv.separator() == ';' ? ',' : '.';
}

// Spreadsheets add and drop empty cells at a row's end. False for a row that is torn, or whose cells have moved.
bool cells_are_in_place(const CsvReader& csv, char mark) {
  if (csv.is_regular()) return true;
  if (respell_number(csv.surplus(), mark)) return false;
  return std::ranges::all_of(columns_always_filled, [&](size_t column) {
    if (!csv.has_column(column)) return true;
    if (column == scored_targets_column) return whole_number(csv.cell(column)).has_value();
    return respell_number(csv.cell(column), mark).has_value();
  });
}

bool starts_next_row(std::string_view line, const std::vector<MetricsRow>& rows) {
  line = line.substr(0, line.find('\0'));  // What a node's crash leaves of data that never reached the disk.
  const std::string start = fmt::format("{},", rows.empty() ? 1 : rows.back().step + 1);
  return line.starts_with(start) || start.starts_with(line);
}

void take_row(const CsvReader& csv, MetricsTable& table) {
  const size_t columns = metrics_columns.size() + table.entries;
  const char mark = decimal_mark_of(csv, columns);
  const int64_t step = whole_number(respell_number(csv.cell(0), mark).value_or("")).value_or(0);
  if (step == 0 || !cells_are_in_place(csv, mark)) {
    table.torn = !csv.line_is_ended() && starts_next_row(csv.line(), table.rows);
    if (!table.torn) table.damaged_lines.push_back(csv.line_number());
    return;
  }
  std::string text = std::to_string(step);
  bool damaged = false;
  for (size_t column = 1; column < columns; ++column) {
    const std::string_view cell = csv.cell(column);
    const std::optional<std::string> number = cell.empty() ? "" : respell_number(cell, mark);
    damaged = damaged || !number;
    table.respelt = table.respelt || (number && *number != cell);
    text.append(",").append(number.value_or(""));
  }
  if (damaged) table.damaged_lines.push_back(csv.line_number());
  table.rows.push_back({step, csv.line_number(), std::move(text)});
}

void drop_rows(MetricsTable& table, const std::vector<bool>& bad) {
  std::vector<MetricsRow> sound;
  for (size_t index = 0; index < bad.size(); ++index) {
    if (bad[index]) {
      table.damaged_lines.push_back(table.rows[index].line_number);
    } else {
      sound.push_back(std::move(table.rows[index]));
    }
  }
  table.rows = std::move(sound);
}

// Of rows with one step, the sound one is that which continues its neighbours, or else the one written last.
std::vector<bool> repeated_rows(const std::vector<MetricsRow>& rows) {
  std::vector<std::tuple<int64_t, int, size_t>> ranking;
  for (size_t index = 0; index < rows.size(); ++index) {
    const int64_t step = rows[index].step;
    const bool follows = index > 0 && rows[index - 1].step == step - 1;
    const bool precedes = index + 1 < rows.size() && rows[index + 1].step == step + 1;
    ranking.emplace_back(step, int{follows} + int{precedes}, index);
  }
  std::ranges::sort(ranking);
  std::vector<bool> bad(rows.size());
  for (size_t place = 0; place + 1 < ranking.size(); ++place) {
    bad[std::get<2>(ranking[place])] = std::get<0>(ranking[place]) == std::get<0>(ranking[place + 1]);
  }
  return bad;
}

// A table that was sorted by another column still has each step beside its neighbours somewhere. A mistyped step
// stands where another is missing, or is both alone and out of order.
std::vector<bool> misnumbered_rows(const std::vector<MetricsRow>& rows) {
  std::vector<int64_t> steps;
  steps.reserve(rows.size());
  for (const MetricsRow& row : rows) steps.push_back(row.step);
  std::ranges::sort(steps);
  const auto has = [&](int64_t step) { return std::ranges::binary_search(steps, step); };
  const auto alone = [&](int64_t step) { return !has(step - 1) && !has(step + 1); };
  std::vector<bool> bad(rows.size());
  for (size_t index = 0; index < rows.size(); ++index) {
    const int64_t step = rows[index].step;
    const int64_t before = index > 0 ? rows[index - 1].step : step;
    const int64_t after = index + 1 < rows.size() ? rows[index + 1].step : step;
    if (before <= step && step <= after) continue;
    const bool fills_a_gap = before != step && after != step && after == before + 2 && !has(before + 1);
    bad[index] = fills_a_gap || (alone(step) && !alone(step > after ? after : before));
  }
  return bad;
}

constexpr std::string_view entry_prefix = "validation_loss_";

// The highest number of such a column in the top lines.
size_t entries_named_in(std::string_view bytes) {
  constexpr size_t most = 4096;
  bytes = bytes.substr(0, 32 * most);
  size_t highest = 0;
  for (size_t at = bytes.find(entry_prefix); at != std::string_view::npos; at = bytes.find(entry_prefix, at + 1)) {
    size_t number = 0;
    std::from_chars(bytes.data() + at + entry_prefix.size(), bytes.data() + bytes.size(), number);
    if (number <= most) highest = std::max(highest, number);
  }
  return highest;
}

}  // namespace

std::vector<std::string> metrics_column_names(size_t entries) {
  std::vector<std::string> names(metrics_columns.begin(), metrics_columns.end());
  for (size_t entry = 1; entry <= entries; ++entry) names.push_back(fmt::format("{}{}", entry_prefix, entry));
  return names;
}

std::string metrics_header(size_t entries) {
  return fmt::format("{}\n", fmt::join(metrics_column_names(entries), ","));
}

std::vector<std::optional<double>> MetricsRow::values() const {
  std::vector<std::optional<double>> found(std::ranges::count(text, ',') + 1);
  std::string_view rest = text;
  for (std::optional<double>& value : found) {
    const std::string_view cell = rest.substr(0, rest.find(','));
    value = plain_number(cell);
    rest.remove_prefix(std::min(cell.size() + 1, rest.size()));
  }
  return found;
}

MetricsTable read_metrics_table(const std::filesystem::path& file) {
  if (std::error_code ignored; !std::filesystem::exists(file, ignored)) return {};
  std::string bytes = read_file(file, 16 * GiB);
  if (metrics_header().starts_with(bytes)) return {};
  if (bytes.find_first_not_of('\0') == std::string::npos) return {.damaged_lines = {1}};
  const size_t entries = entries_named_in(bytes);
  const std::vector<std::string> names = metrics_column_names(entries);
  const std::vector<std::string_view> columns(names.begin(), names.end());
  CsvReader csv(std::move(bytes), columns);
  if (csv.columns_found() == 0 && csv.advance()) refuse_foreign_metrics(file);
  MetricsTable table{.columns_found = csv.columns_found(), .entries = entries};
  while (csv.advance()) take_row(csv, table);
  table.has_other_text = csv.has_other_text();
  drop_rows(table, repeated_rows(table.rows));
  drop_rows(table, misnumbered_rows(table.rows));
  std::ranges::sort(table.rows, {}, &MetricsRow::step);
  std::ranges::sort(table.damaged_lines);
  table.damaged_lines.erase(std::ranges::unique(table.damaged_lines).begin(), table.damaged_lines.end());
  return table;
}

void refuse_foreign_metrics(const std::filesystem::path& file) {
  refuse("{}: does not begin with Tessera's columns ({}); move it away, or name another run directory", file.string(),
         fmt::join(metrics_columns, ","));
}

}  // namespace tessera
