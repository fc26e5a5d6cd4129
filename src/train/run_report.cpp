#include "run_report.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "provenance.hpp"
#include "tessera/core/json.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/units.hpp"
#include "tessera/rundir/job_list.hpp"
#include "tessera/rundir/run_files.hpp"
#include "tessera/storage/files.hpp"

namespace tessera {
namespace {

using Json = nlohmann::ordered_json;

constexpr double seconds_between_lines = 2;

double median(std::vector<double> values) {
  if (values.empty()) return 0;
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

std::string_view status_word(ExitStatus status) {
  switch (status) {
    case ExitStatus::finished: return "finished";
    case ExitStatus::interrupted: return "interrupted";
    case ExitStatus::stopped: return "stopped";
    case ExitStatus::diverged: return "diverged";
    default: return "failed";
  }
}

// A cause may quote a file name that is not UTF-8.
void write_summary(const std::filesystem::path& directory, const Json& summary) {
  make_way(directory / "summary.json", summary_output);
  write_file_atomically(directory / "summary.json", summary.dump(1, ' ', false, Json::error_handler_t::replace) + "\n");
}

Json json_of(const TimingTable& table) {
  if (table.rows.empty()) return {};
  const auto add_figures = [](Json object, const TimingRow& row) {
    object.update({{"minimum", row.minimum}, {"mean", row.mean}, {"maximum", row.maximum}});
    return object;
  };
  Json rows = Json::array();
  for (const TimingRow& row : table.rows) rows.push_back(add_figures({{"group", row.group}, {"name", row.name}}, row));
  return {{"sampled_steps", table.sampled_steps}, {"total", add_figures(Json::object(), table.total)}, {"rows", rows}};
}

void set_aside_if_present(const std::filesystem::path& file, std::string_view why) {
  if (std::error_code ignored; !std::filesystem::exists(file, ignored)) return;
  warn(fmt::format("{}: {}, so it is now {}", file.string(), why, set_aside(file, "old")));
}

// A plan that lies here before the run's first job is one that the user saved, perhaps for another machine.
void record_plan(const std::filesystem::path& directory, const std::string& plan) {
  const std::filesystem::path file = directory / "plan.json";
  make_way(file, plan_output);
  if (std::error_code ignored; exists(file, ignored) && !exists(directory / "jobs.csv", ignored) &&
                               file_size(file, ignored) > 0 && read_file(file) != plan) {
    set_aside_if_present(file, "no job here wrote this plan");
  }
  write_file_atomically(file, plan);
}

std::string describe_rate(double rate) { return fmt::format("{:.{}f}", rate, rate < 10 ? 2 : 0); }

std::string describe_accuracy(std::optional<double> accuracy) {
  return accuracy ? fmt::format("  accuracy {:5.1f}%", 100 * *accuracy) : "";
}

std::string describe_validation(std::optional<double> loss, std::optional<double> accuracy) {
  return loss ? fmt::format("  validation loss {:.4f}{}", *loss, describe_accuracy(accuracy)) : "";
}

// They describe the rows that have just been set aside.
void set_earlier_run_aside(const std::filesystem::path& directory) {
  for (const char* name : {"jobs.csv", "plan.json", "summary.json"}) {
    set_aside_if_present(directory / name, "it belongs with those rows");
  }
}

MetricsFile open_metrics(const std::filesystem::path& file, const RunReport::Facts& facts) {
  if (!facts.keeps_metrics) {
    if (set_metrics_aside(file)) set_earlier_run_aside(file.parent_path());
    return {file, 0};
  }
  const bool existed = std::filesystem::exists(file);
  MetricsFile metrics(file, facts.first_step);
  const bool new_branch = facts.branch && existed && metrics.last_step() == 0;
  if (metrics.last_step() < facts.first_step && !new_branch) {
    warn(fmt::format("{}: has no rows after step {}, and the checkpoint is of step {}; those between stay missing",
                     file.string(), metrics.last_step(), facts.first_step));
  }
  return metrics;
}

}  // namespace

RunReport::RunReport(std::filesystem::path directory, const Facts& facts, const std::string& plan)
    : directory_(std::move(directory)), facts_(facts), metrics_(open_metrics(directory_ / "metrics.csv", facts)) {
  // If this job is killed, an earlier job's summary must not be mistaken for its own.
  make_way(directory_ / "summary.json", summary_output);
  std::filesystem::remove(directory_ / "summary.json");
  make_way(directory_ / "jobs.csv", job_list_output);
  record_plan(directory_, plan);
  add_to_job_list(directory_ / "jobs.csv", {facts.first_step, time_now(), std::to_string(facts.ranks)});
}

void RunReport::add(const StepMetrics& row) {
  metrics_.append(row);
  step_seconds_.push_back(row.step_seconds);
  if (steps_printed_ == 0 || row.step == facts_.last_step || row.validation_loss ||
      since_line_.seconds() >= seconds_between_lines) {
    print_progress(row);
  }
}

void RunReport::add_validation(double loss, std::optional<double> accuracy) {
  if (facts_.first_step > 0 && metrics_.last_step() == facts_.first_step) metrics_.set_validation(loss, accuracy);
  note(fmt::format("step {}{}", facts_.first_step, describe_validation(loss, accuracy)));
}

void RunReport::print_progress(const StepMetrics& row) {
  const auto recent = std::span(step_seconds_).subspan(steps_printed_);
  const double mean_seconds = std::accumulate(recent.begin(), recent.end(), 0.0) / static_cast<double>(recent.size());
  const double pace = since_start_.seconds() / static_cast<double>(step_seconds_.size());  // Saves count too.
  const std::string last = std::to_string(facts_.last_step);
  note(fmt::format("step {:>{}}/{}  loss {:7.4f}{}  {:>7.0f} {}/s  {:>6} left{}", row.step, last.size(), last, row.loss,
                   describe_accuracy(row.accuracy),
                   row.tokens_per_second.value_or(row.samples_per_second) * row.step_seconds / mean_seconds,
                   row.tokens_per_second ? "tokens" : "samples",
                   format_duration(pace * static_cast<double>(facts_.last_step - row.step)),
                   describe_validation(row.validation_loss, row.validation_accuracy)));
  steps_printed_ = step_seconds_.size();
  since_line_ = {};
}

void RunReport::saved(const std::filesystem::path& file, double seconds) {
  save_seconds_.push_back(seconds);
  note(fmt::format("saved {} in {:.2f} s", file.string(), seconds));
}

void RunReport::finish(const Ending& ending, const TimingTable& timing) {
  const std::string_view status = status_word(ending.status);
  const double seconds = median(step_seconds_);
  const double rate = seconds > 0 ? facts_.operations_per_step / seconds : 0;
  const int64_t step = facts_.first_step + std::ssize(step_seconds_);
  const Json summary = {{"status", status},
                        {"cause", ending.cause},
                        {"step", step},
                        {"step_seconds", seconds},
                        {"save_seconds", median(save_seconds_)},
                        {"device_bytes", facts_.device_bytes},
                        {"host_bytes", facts_.host_bytes},
                        {"offload_bytes_per_step", facts_.offload_bytes},
                        {"ranks", facts_.ranks},
                        {"model_flops_per_second", rate},
                        {"predicted_step_seconds", facts_.predicted_seconds},
                        {"timing", json_of(timing)}};
  write_summary(directory_, summary);
  if (!step_seconds_.empty() && !timing.rows.empty()) note(format_table(timing));
  if (ending.status == ExitStatus::interrupted) {
    note(fmt::format("step {} is saved, because of {}; the same line continues the run", step, ending.cause));
  } else if (ending.status == ExitStatus::stopped) {
    note(fmt::format("step {} is saved; remove {} to let the run continue", step, (directory_ / "STOP").string()));
  } else if (ending.status == ExitStatus::finished && !ending.cause.empty()) {
    warn(ending.cause);
  }
  if (step_seconds_.empty()) return;
  note(fmt::format("{} {} step {} in {}: {:.3g} s a step ({:.3g} predicted), {} GFLOP/s a rank; results are in {}",
                   status, status == "finished" ? "at" : "after", step, format_duration(since_start_.seconds()),
                   seconds, facts_.predicted_seconds, describe_rate(rate / 1e9 / facts_.ranks), directory_.string()));
}

void RunReport::report_failure(const std::filesystem::path& directory, int64_t step, const std::string& cause) {
  write_summary(directory, {{"status", "failed"}, {"cause", cause}, {"step", step < 0 ? Json() : Json(step)}});
}

bool RunReport::says_finished(const std::filesystem::path& directory, int64_t step) {
  try {
    nlohmann::json summary = parse_json_object(read_file(directory / "summary.json"), "summary.json");
    return summary["status"] == "finished" && summary["step"] == step;
  } catch (const Error&) {  // One that is absent or damaged is written anew.
    return false;
  }
}

}  // namespace tessera
