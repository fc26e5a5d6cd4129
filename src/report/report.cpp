#include "tessera/report/report.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "curves.hpp"
#include "field.hpp"
#include "pipeline_chart.hpp"
#include "privacy.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/json.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/version.hpp"
#include "tessera/storage/files.hpp"

namespace tessera::report {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr size_t most_rows = 200, most_open_jobs = 10;

// What the report leaves out is said both at the terminal and on the page.
void leave_out(const std::string& fault, const fs::path& directory, std::vector<std::string>& omissions) {
  warn((directory / fault).string());
  omissions.push_back(fault);
}

json read_document(const fs::path& directory, const std::string& name, std::vector<std::string>& omissions) {
  if (std::error_code ignored; !fs::exists(directory / name, ignored)) return {};
  try {
    return parse_json_object(read_file(directory / name), (directory / name).string());
  } catch (const Error& error) {
    const std::string_view cause = std::string_view(error.what()).substr((directory / name).string().size());
    leave_out(fmt::format("{}{}; the report leaves it out", name, cause), directory, omissions);
    return {};
  }
}

Markup fact(std::string_view name, const std::string& value) {
  return value.empty() ? Markup() : Markup("<tr><th>{}</th><td>{}</td></tr>\n", name, value);
}

Markup table(const Markup& rows) { return Markup("<table>\n{}</table>\n", rows); }

// The first of them, if there are very many.
template <class Item, class Row>
Markup rows_of(const std::vector<Item>& items, const Row& row) {
  Markup rows;
  for (size_t index = 0; index < std::min(items.size(), most_rows); ++index) rows += row(items[index]);
  if (items.size() > most_rows) rows += Markup("<tr><th>and {} more</th></tr>\n", items.size() - most_rows);
  return rows;
}

Markup folded(std::string_view title, const Markup& rows) {
  return rows.empty() ? Markup() : Markup("<details><summary>{}</summary>{}</details>\n", title, table(rows));
}

Markup bar(int colour, double part, double whole) {
  if (part <= 0 || whole <= 0) return {};
  return Markup("<i class='c{}' style='width:{:.2f}%'></i>", colour, 100 * std::min(part / whole, 1.0));
}

Markup heading(const fs::path& directory, const std::string& name, Field summary, const Markup& omissions) {
  std::string status = summary ? summary["status"].text() : "status unknown", cause = summary["cause"].text();
  if (std::error_code ignored; !fs::exists(directory / "summary.json", ignored)) {
    status = "no summary yet";
    cause = "A job is under way, or was killed before it could write one.";
  }
  int colour = status == "finished" && cause.empty() ? 2 : 1;
  if (status == "failed" || status == "diverged") colour = 4;
  return Markup("<header><h1>{}</h1><span class='status c{}'>{}</span>{}{}</header>\n", name, colour, status,
                cause.empty() ? Markup() : Markup("<p>{}</p>", cause), omissions);
}

Markup tiles(const History& history, Field plan, Field summary) {
  Markup all;
  const auto add = [&](const char* name, const std::string& value) {
    if (!value.empty()) all += Markup("<div><dt>{}</dt><dd>{}</dd></div>\n", name, value);
  };
  const auto last = [](const Series& series) { return series.empty() ? "" : format_number(series.back().value); };
  const std::string step = history.last_step > 0 ? std::to_string(history.last_step) : summary["step"].text();
  add("Step", step.empty() || !plan["steps"] ? step : fmt::format("{} of {}", step, plan["steps"].text()));
  add("Last loss", last(history.loss));
  add("Validation loss", last(history.validation_loss));
  if (const Series& accuracy = history.validation_accuracy; !accuracy.empty()) {
    add("Validation accuracy", fmt::format("{:.1f}%", 100 * accuracy.back().value));
  }
  add("Median step", summary["step_seconds"].seconds());
  add("Parameters", plan["parameters"] ? format_count(plan["parameters"].number()) : "");
  add("Ranks", plan["made_for"]["ranks"].text());
  return Markup("<dl class='tiles'>{}</dl>\n", all);
}

std::string describe_mesh(Field mesh) {
  if (!mesh) return "";
  return fmt::format("{} pipeline × {} data × {} tensor", mesh["pipeline"].text(), mesh["data"].text(),
                     mesh["tensor"].text());
}

bool has_pipeline(Field plan) { return plan["mesh"]["pipeline"].count() > 1 || plan["virtual_stages"].count() > 1; }

std::string describe_runner_up(Field other) {
  return fmt::format("{}{}, microbatches of {}, {}, {}", describe_mesh(other["mesh"]),
                     has_pipeline(other) ? ", " + other["schedule"].text() : "", other["microbatch_size"].text(),
                     other["sharding"].text(), other["memory"].text());
}

Markup plan_card(Field plan) {
  const auto share = [&](const char* key) {
    const double part = plan["state"][key].number();
    return part > 0 ? fmt::format("{:.0f}%", 100 * part) : "";
  };
  const bool resident = plan["state"] && share("sharded_weights").empty() && share("offloaded_optimizer").empty();
  const std::string predicted = plan["step_seconds"].seconds();
  const std::vector<std::pair<const char*, std::string>> facts = {
      {"Device", plan["made_for"]["device"].text()},
      {"Precision", plan["made_for"]["precision"].text()},
      {"Mesh", describe_mesh(plan["mesh"])},
      {"Sharding", plan["sharding"].text()},
      {"Schedule", has_pipeline(plan) ? plan["schedule"].text() : ""},
      {"Batch", plan["made_for"]["batch_size"].text()},
      {"Microbatches", fmt::format("{} of size {}", plan["microbatches"].text(), plan["microbatch_size"].text())},
      {"Recomputation", plan["recompute"].text()},
      {"Model state", resident ? "all on the device" : ""},
      {"Sharded weights", share("sharded_weights")},
      {"Offloaded optimizer", share("offloaded_optimizer")},
      {"Offloaded weights", share("offloaded_weights")},
      {"Predicted step", predicted.empty() ? "" : fmt::format("{}, at {} rates", predicted, plan["rates"].text())}};
  Markup body = table(rows_of(facts, [](const auto& entry) { return fact(entry.first, entry.second); }));
  body += folded("Model", rows_of(plan["model"].members(), [](const auto& key) {
                   const std::string value = key.second.text();
                   return fact(key.first, value == "none" || value == "auto" ? "" : value);
                 }));
  int number = 0;
  body += folded("Stages", rows_of(plan["stages"].items(), [&](Field stage) {
                   const std::vector<Field> sections = stage["sections"].items();
                   std::string text = sections.empty() ? "" : sections.front().text();
                   if (sections.size() > 1) text += " to " + sections.back().text();
                   return fact(fmt::format("Stage {}", number++), text);
                 }));
  body += folded("Runners-up", rows_of(plan["alternatives"].items(), [](Field other) {
                   return fact(describe_runner_up(other),
                               fmt::format("{}: {}", other["step_seconds"].seconds(), other["reason"].text()));
                 }));
  return card("Plan", body);
}

Markup pool_by_kind(const char* name, Field total, Field kinds) {
  constexpr std::array names = {"weights", "gradients", "optimizer", "activations", "scratch", "data", "gaps"};
  Markup bars, rows;
  for (int colour = 0; colour < std::ssize(names); ++colour) {
    const Field kind = kinds[names.at(colour)];
    if (kind.number() == 0) continue;
    bars += bar(colour, kind.number(), total.number());
    rows += Markup("<tr><td>{}</td><td class='number'>{}</td><td class='number'>{:.1f}%</td></tr>\n",
                   swatch(colour, names.at(colour)), kind.bytes(), 100 * kind.number() / std::max(total.number(), 1.0));
  }
  Markup pool("<h3>{}: {}</h3>", name, total.bytes());
  return rows.empty() ? pool : pool += Markup("<div class='bar tall'>{}</div>{}", bars, table(rows));
}

Markup memory_card(Field plan) {
  const Field memory = plan["memory"];
  Markup body = pool_by_kind("Device", plan["device_bytes"], memory["device"]);
  body += pool_by_kind("Host", plan["host_bytes"], memory["host"]);
  body += remark(memory ? "Live at the step's peak on the fullest rank. Libraries take more."
                        : "The version that wrote this plan did not record memory by kind.");
  return card("Memory", body);
}

Markup timing_card(Field summary) {
  const Field timing = summary["timing"];
  if (!timing) return card("Timing", remark("There is no timing table: a job writes one as it ends."), true);
  const double total = timing["total"]["mean"].number();
  const auto figures = [&](Field row) {
    return Markup(
        "<td class='number'>{:.3f}</td><td class='number'>{:.3f}</td><td class='number'>{:.3f}</td>"
        "<td class='number'>{:.1f}%</td>",
        row["minimum"].number(), row["mean"].number(), row["maximum"].number(),
        total > 0 ? 100 * row["mean"].number() / total : 0);
  };
  Markup rows(
      "<tr><th colspan='2'>Seconds, over ranks</th><th class='number'>minimum</th><th class='number'>mean</th>"
      "<th class='number'>maximum</th><th class='number'>share</th><th></th></tr>\n");
  const std::map<std::string, int> colours = {{"compute", 0}, {"communication", 3}, {"waiting", 1}};
  std::string previous;
  rows += rows_of(timing["rows"].items(), [&](Field row) {
    if (row["maximum"].number() == 0) return Markup();
    const std::string group = row["group"].text();
    return Markup("<tr><th>{}</th><td>{}</td>{}<td class='share'><div class='bar'>{}</div></td></tr>\n",
                  std::exchange(previous, group) == group ? "" : group, row["name"].text(), figures(row),
                  bar(colours.contains(group) ? colours.at(group) : 6, row["mean"].number(), total));
  });
  rows += Markup("<tr class='total'><td colspan='2'>total</td>{}<td></td></tr>\n", figures(timing["total"]));
  const std::string caption = fmt::format("Of the last job. The time of all steps is divided as in {} sampled step(s).",
                                          timing["sampled_steps"].text());
  return card("Timing", table(rows) += remark(caption), true);
}

Markup pipeline_card(Field plan) {
  if (!has_pipeline(plan)) return card("Pipeline", remark("The model is one stage, so there is no pipeline."), true);
  const int ranks = std::max(plan["mesh"]["pipeline"].count(), 1);
  const auto stages = static_cast<int>(plan["stages"].items().size());
  return card("Pipeline",
              pipeline_chart({plan["schedule"].text(), ranks, plan["microbatches"].count(), stages / ranks}), true);
}

Markup jobs_card(const std::vector<JobStart>& jobs) {
  if (jobs.empty()) return card("Jobs", remark("There is no jobs.csv, so restarts are not marked."), true);
  Markup rows("<tr><th>Began after step</th><th>Started (UTC)</th><th>Ranks</th></tr>\n");
  rows += rows_of(std::vector(jobs.rbegin(), jobs.rend()), [](const JobStart& job) {
    return Markup("<tr><td>{}</td><td>{}</td><td>{}</td></tr>\n", job.after_step, job.started, job.ranks);
  });
  if (jobs.size() <= most_open_jobs) return card("Jobs", table(rows), true);
  return card("Jobs", folded(fmt::format("{} jobs, the newest first", jobs.size()), rows), true);
}

}  // namespace
}  // namespace tessera::report

std::string tessera::report_page(const std::filesystem::path& directory) {
  using namespace report;
  std::error_code error;
  const fs::path full = fs::canonical(directory, error);
  if (error) refuse("{}: {}; name the run.directory of a run", directory.string(), error.message());
  const Privacy privacy(full);
  std::vector<std::string> faults;
  json summary_document = read_document(directory, "summary.json", faults);
  privacy.clean(summary_document);
  const Field summary(summary_document);
  // A job that failed while it started has left only a summary.
  if (!fs::exists(directory / "metrics.csv", error) && !(summary["status"] && summary["cause"])) {
    refuse("{}: has no metrics.csv, which a job writes before its first step; name the run.directory of a run",
           directory.string());
  }
  History history = read_history(directory);
  for (JobStart& job : history.jobs) job.started = privacy.cleaned(job.started);
  for (const auto& [name, lines] :
       {std::pair("metrics.csv", history.damaged_lines), std::pair("jobs.csv", history.damaged_jobs)}) {
    if (lines == 0) continue;
    leave_out(fmt::format("{}: {} line(s) are damaged or misnumbered; the report leaves that out", name, lines),
              directory, faults);
  }
  json plan_document = read_document(directory, "plan.json", faults);
  privacy.clean(plan_document);
  const Field plan(plan_document);

  const std::string name = privacy.cleaned(full.filename());
  Markup omissions, cards;
  for (const std::string& fault : faults) omissions += Markup("<p>{}.</p>", privacy.cleaned(fault));
  if (plan) {
    cards += plan_card(plan);
    cards += memory_card(plan);
  }
  cards += timing_card(summary);
  if (plan) cards += pipeline_card(plan);
  cards += jobs_card(history.jobs);
  const Markup body(
      "{}<main>{}<div class='cards'>\n{}</div><div class='cards'>\n{}</div></main>"
      "<footer>Written by Tessera {}</footer>\n",
      heading(full, name, summary, omissions), tiles(history, plan, summary), curve_cards(history), cards, version);
  return page(name + " · Tessera", body).html();
}
