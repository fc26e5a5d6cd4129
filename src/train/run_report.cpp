#include "run_report.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "provenance.hpp"
#include "tessera/core/json.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/units.hpp"
#include "tessera/rundir/channel_record.hpp"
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

constexpr double steps_of_expert_loads = 10;

std::string describe_experts(const StepMetrics& row) {
  return row.balance_loss
             ? fmt::format("  balance {:.3f}  busiest {:.2f}x", *row.balance_loss, std::ranges::max(row.expert_loads))
             : "";
}

std::string describe_margin(std::optional<double> margin) {
  return margin ? fmt::format("  margin {:6.3f}", *margin) : "";
}

std::string describe_validation(const std::optional<ValidationMetrics>& found) {
  if (!found) return "";
  return fmt::format("  validation loss {}{}{}", format_loss(found->loss), describe_margin(found->margin),
                     describe_accuracy(found->accuracy));
}

template <class Number>
Json or_null(std::optional<Number> value) {
  return value ? Json(*value) : Json();
}

// They describe the rows that have just been set aside.
void set_earlier_run_aside(const std::filesystem::path& directory) {
  for (const char* name : {"jobs.csv", "plan.json", "summary.json"}) {
    set_aside_if_present(directory / name, "it belongs with those rows");
  }
}

MetricsFile open_metrics(const std::filesystem::path& file, const RunReport::Facts& facts) {
  const size_t entries = facts.validation_entries.size() > 1 ? facts.validation_entries.size() : 0;
  if (!facts.keeps_metrics) {
    if (set_metrics_aside(file)) set_earlier_run_aside(file.parent_path());
    if (const auto record = file.parent_path() / channel_record_name; !is_foreign(record, channel_record_output))
      set_aside_if_present(record, "it is of an earlier run");
    return {file, 0, entries};
  }
  const bool existed = std::filesystem::exists(file);
  MetricsFile metrics(file, facts.first_step, entries);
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

void RunReport::Throughput::add(const StepMetrics& row) {
  ++steps;
  seconds += row.step_seconds;
  items += row.tokens_per_second.value_or(row.samples_per_second) * row.step_seconds;
  operations += row.operations;
}

void RunReport::add(const StepMetrics& row) {
  metrics_.append(row);
  step_seconds_.push_back(row.step_seconds);
  all_.add(row);
  unprinted_.add(row);
  loss_ = row.loss;
  expert_loads_.resize(row.expert_loads.size());
  for (size_t layer = 0; layer < expert_loads_.size(); ++layer)
    expert_loads_[layer] +=
        (row.expert_loads[layer] - expert_loads_[layer]) / std::min(all_.steps, steps_of_expert_loads);
  if (row.validation) validation_loss_ = row.validation->loss;
  if (all_.steps == 1 || row.step == facts_.last_step || row.validation ||
      since_line_.seconds() >= seconds_between_lines)
    print_progress(row);
}

void RunReport::add_validation(const ValidationMetrics& validation) {
  if (facts_.first_step > 0 && metrics_.last_step() == facts_.first_step) metrics_.set_validation(validation);
  validation_loss_ = validation.loss;
  note(fmt::format("step {}{}", facts_.first_step, describe_validation(validation)));
  print_entries(validation);
}

std::optional<double> RunReport::mfu(double rate) const {
  return facts_.peak_rate ? std::optional(rate / facts_.ranks / *facts_.peak_rate) : std::nullopt;
}

void RunReport::print_progress(const StepMetrics& row) {
  const Throughput recent = std::exchange(unprinted_, {});
  const double pace = since_start_.seconds() / all_.steps;  // Saves count too.
  std::string speed =
      fmt::format("{:>7.0f} {}/s", recent.items / recent.seconds, row.tokens_per_second ? "tokens" : "samples");
  // By the whole job's padding, so that the columns stay in place.
  if (const auto positions = static_cast<double>(facts_.positions_per_step);
      all_.items < 0.995 * all_.steps * positions)
    speed += fmt::format("  padding {:2.0f}%", std::max(100 * (1 - recent.items / (recent.steps * positions)), 0.0));
  if (const std::optional<double> share = mfu(recent.operations / recent.seconds))
    speed += fmt::format("  MFU {:2.0f}%", 100 * *share);
  const std::string last = std::to_string(facts_.last_step);
  note(fmt::format(
      "step {:>{}}/{}  loss {:>7}{}{}  {}  {:>6} left{}", row.step, last.size(), last, format_loss(row.loss),
      describe_margin(row.margin), describe_accuracy(row.accuracy) + describe_experts(row), speed,
      format_duration(pace * static_cast<double>(facts_.last_step - row.step)), describe_validation(row.validation)));
  if (row.validation) print_entries(*row.validation);
  since_line_ = {};
}

void RunReport::print_entries(const ValidationMetrics& validation) const {
  for (size_t entry = 0; entry < validation.entry_losses.size(); ++entry) {
    const std::optional<double> loss = validation.entry_losses[entry];
    note(fmt::format("        validation loss {} on {}", loss ? format_loss(*loss) : "none",
                     facts_.validation_entries[entry].name));
  }
}

void RunReport::saved(const FinishedSave& save, int64_t snapshot_bytes) {
  save_seconds_.push_back(save.seconds);
  snapshot_bytes_ = std::max(snapshot_bytes_, snapshot_bytes);
  note(fmt::format("saved {} in {:.2f} s{}", save.file.string(), save.seconds,
                   snapshot_bytes > 0 ? fmt::format(", of which training waited {:.2f} s", save.wait_seconds) : ""));
}

void RunReport::finish(const Ending& ending, const TimingTable& timing, std::optional<int64_t> best_step) {
  const std::string_view status = status_word(ending.status);
  const double seconds = median(step_seconds_);
  const double rate = seconds > 0 ? all_.operations / all_.steps / seconds : 0;
  const int64_t step = facts_.first_step + std::ssize(step_seconds_);
  Json summary = {{"status", status},
                  {"cause", ending.cause},
                  {"step", step},
                  {"loss", or_null(loss_)},
                  {"validation_loss", or_null(validation_loss_)},
                  {"best_step", or_null(best_step)},
                  {"step_seconds", seconds},
                  {"save_seconds", median(save_seconds_)},
                  {"device_bytes", facts_.device_bytes},
                  {"host_bytes", facts_.host_bytes},
                  {"snapshot_bytes", snapshot_bytes_},
                  {"offload_bytes_per_step", facts_.offload_bytes},
                  {"ranks", facts_.ranks},
                  {"model_flops_per_second", rate},
                  {"mfu", seconds > 0 ? or_null(mfu(rate)) : Json()},
                  {"predicted_step_seconds", facts_.predicted_seconds},
                  {"timing", json_of(timing)}};
  if (!expert_loads_.empty()) summary["expert_loads"] = expert_loads_;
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
