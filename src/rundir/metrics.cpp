#include "tessera/rundir/metrics.hpp"

#include <fmt/ranges.h>
#include <sys/stat.h>

#include <algorithm>

#include "tessera/core/error.hpp"
#include "tessera/core/log.hpp"
#include "tessera/rundir/metrics_table.hpp"
#include "tessera/storage/outputs.hpp"

namespace tessera {
namespace {

std::string cell(std::optional<double> value) { return value ? fmt::format("{:.9g}", *value) : ""; }

// One row's cells, which are set by the names of their columns.
class Cells {
 public:
  Cells(std::string_view row, size_t entries) : cells_(metrics_columns.size() + entries) {
    for (std::string& own : cells_) {
      own = row.substr(0, row.find(','));
      row.remove_prefix(std::min(own.size() + 1, row.size()));
    }
  }

  void set(std::string_view column, std::string text) {
    cells_.at(std::ranges::find(metrics_columns, column) - metrics_columns.begin()) = std::move(text);
  }
  void set(const ValidationMetrics& validation) {
    set("validation_loss", cell(validation.loss));
    set("validation_accuracy", cell(validation.accuracy));
    set("validation_margin", cell(validation.margin));
    for (size_t entry = 0; entry < validation.entry_losses.size(); ++entry)
      cells_.at(metrics_columns.size() + entry) = cell(validation.entry_losses[entry]);
  }
  std::string line() const { return fmt::format("{}\n", fmt::join(cells_, ",")); }

 private:
  std::vector<std::string> cells_;
};

// Other trainers also write a step, a loss, a norm and a rate, so a few matching columns are not enough.
MetricsTable read_own_metrics(const std::filesystem::path& file) {
  constexpr int fewest_columns = 6;
  MetricsTable table = read_metrics_table(file);
  if (table.columns_found > 0 && table.columns_found < fewest_columns) refuse_foreign_metrics(file);
  return table;
}

// The rows that a job runs again follow the checkpoint's without a gap, and come later in the file. Returns the others.
std::vector<int64_t> drop_rows_after(int64_t last_step, MetricsTable& table) {
  const auto first = std::ranges::upper_bound(table.rows, last_step, {}, &MetricsRow::step);
  int64_t previous = first == table.rows.begin() ? last_step : first[-1].step;
  const int64_t last_line = first == table.rows.begin() ? 0 : first[-1].line_number;
  std::vector<int64_t> strays;
  for (auto row = first; row != table.rows.end(); ++row) {
    if (row->step == previous + 1 && row->line_number > last_line) {
      ++previous;
    } else {
      strays.push_back(row->line_number);
    }
  }
  table.rows.erase(first, table.rows.end());
  return strays;
}

// Empty if nothing is lost but what the job will write again.
std::string describe_loss(const MetricsTable& table, std::vector<int64_t> lines, int64_t last_step) {
  lines.insert(lines.end(), table.damaged_lines.begin(), table.damaged_lines.end());
  if (!lines.empty()) {
    return fmt::format("left out what is damaged or misnumbered in {} line(s), first in line {}", lines.size(),
                       std::ranges::min(lines));
  }
  if (table.torn && !table.rows.empty() && table.rows.back().step < last_step)
    return "left out a row that is cut short";
  if (table.has_other_text) return "left out the columns and notes that are not Tessera's";
  return table.respelt ? "its numbers are written plainly again" : "";
}

std::optional<uint64_t> inode_of(const std::filesystem::path& file, int64_t expected_bytes) {
  struct stat status {};
  if (stat(file.c_str(), &status) != 0 || status.st_size != expected_bytes) return std::nullopt;
  return status.st_ino;
}

// Of a text of whole lines.
size_t start_of_last_line(std::string_view text) { return text.rfind('\n', text.size() - 2) + 1; }

}  // namespace

MetricsFile::MetricsFile(std::filesystem::path file, int64_t last_step, size_t entries) : path_(std::move(file)) {
  MetricsTable table = read_own_metrics(path_);
  const std::vector<int64_t> strays = drop_rows_after(last_step, table);
  if (const std::string loss = describe_loss(table, strays, last_step); !loss.empty()) {
    warn(fmt::format("{}: {}; the file as it was is in {}", path_.string(), loss, keep_copy(path_, "old")));
  }
  entries_ = table.rows.empty() ? entries : std::max(entries, table.entries);
  text_ = metrics_header(entries_);
  for (const MetricsRow& row : table.rows) text_.append(row.text).append(entries_ - table.entries, ',').push_back('\n');
  if (!table.rows.empty()) last_step_ = table.rows.back().step;
  if (inode_of(path_, std::ssize(text_)) && read_file(path_, std::ssize(text_)) == text_) {
    open();
  } else {
    rewrite();
  }
}

void MetricsFile::open() {
  file_ = std::make_unique<File>(path_, File::Mode::update);
  inode_ = inode_of(path_, std::ssize(text_));
}

void MetricsFile::rewrite() {
  write_file_atomically(output_target(path_), text_);
  open();
}

// An editor or a spreadsheet may replace the file with an older copy while the job runs.
void MetricsFile::undo_outside_change() {
  if (inode_of(path_, std::ssize(text_)) == inode_) return;
  if (std::error_code ignored; std::filesystem::exists(path_, ignored)) {
    if (inode_of(path_, std::ssize(text_)) && read_file(path_, 16 * GiB) == text_) return open();
    warn(fmt::format("{}: something else changed it while this job ran; that version is now {}", path_.string(),
                     set_aside(path_, "old")));
  }
  rewrite();
}

void MetricsFile::append(const StepMetrics& row) {
  undo_outside_change();
  Cells cells(std::to_string(row.step), entries_);
  cells.set("loss", cell(row.loss));
  cells.set("grad_norm", cell(row.grad_norm));
  cells.set("learning_rate", cell(row.learning_rate));
  cells.set("step_seconds", cell(row.step_seconds));
  cells.set("samples_per_second", cell(row.samples_per_second));
  cells.set("tokens_per_second", cell(row.tokens_per_second));
  cells.set("scored_targets", std::to_string(row.scored_targets));
  cells.set("accuracy", cell(row.accuracy));
  cells.set("tokens_seen", row.tokens_seen ? std::to_string(*row.tokens_seen) : "");
  cells.set("margin", cell(row.margin));
  cells.set("z_loss", cell(row.z_loss));
  cells.set("balance_loss", cell(row.balance_loss));
  cells.set("expert_load", row.expert_loads.empty() ? "" : cell(std::ranges::max(row.expert_loads)));
  if (row.validation) cells.set(*row.validation);
  const std::string line = cells.line();
  file_->write(std::ssize(text_), std::as_bytes(std::span(line)));
  text_ += line;
  last_step_ = row.step;
}

void MetricsFile::set_validation(const ValidationMetrics& validation) {
  undo_outside_change();
  const size_t start = start_of_last_line(text_);
  Cells cells(std::string_view(text_).substr(start, text_.size() - start - 1), entries_);
  cells.set(validation);
  text_.replace(start, std::string::npos, cells.line());
  rewrite();
}

void MetricsFile::sync() {
  undo_outside_change();
  file_->sync();
}

bool has_own_metrics(const std::filesystem::path& file) {
  std::error_code ignored;
  if (!std::filesystem::exists(file, ignored)) return false;
  read_own_metrics(file);
  return std::filesystem::file_size(file, ignored) > 0;
}

bool set_metrics_aside(const std::filesystem::path& file) {
  const MetricsTable table = read_own_metrics(file);
  if (table.rows.empty() && describe_loss(table, {}, 0).empty()) return false;
  warn(fmt::format("{}: no checkpoint here continues its rows, so they are now in {}", file.string(),
                   set_aside(file, "old")));
  return true;
}

}  // namespace tessera
