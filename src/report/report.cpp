#include "tessera/report/report.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "channels/channel_cards.hpp"
#include "curves.hpp"
#include "deck_cards.hpp"
#include "field.hpp"
#include "pipeline_chart.hpp"
#include "results.hpp"
#include "tessera/core/log.hpp"

namespace tessera::report {
namespace {

constexpr size_t most_rows = 200, most_open_jobs = 10;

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

Markup heading(const Run& run) {
  Markup notes = run.cause.empty() ? Markup() : Markup("<p>{}</p>", run.cause);
  for (const std::string& omission : run.omissions) notes += Markup("<p>{}.</p>", omission);
  return Markup("<header><h1>{}</h1><span class='status c{}'>{}</span>{}</header>\n", run.name, status_colour(run),
                run.status, notes);
}

std::string describe_mesh(Field mesh) {
  if (!mesh) return "";
  return fmt::format("{} pipeline × {} data × {} tensor", mesh["pipeline"].text(), mesh["data"].text(),
                     mesh["tensor"].text()) +
         (mesh["context"].count() > 1 ? fmt::format(", with each sample over {}", mesh["context"].count()) : "") +
         (mesh["expert"].count() > 1 ? fmt::format(", with experts over {}", mesh["expert"].count()) : "");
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
  return card("Timing", Markup("<div class='timing'>{}</div>{}", table(rows), remark(caption)), true);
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

std::string tessera::report_page(const std::filesystem::path& directory, bool pictures) {
  using namespace report;
  Run run = read_run(directory, Privacy(std::array{directory}));
  if (run.channels && !pictures) run.channels->pictures.clear();
  if (run.channels && !run.channels->pictures.empty())
    note("the page has pictures of your validation data; --no-pictures leaves them out");
  const Field plan(run.plan), summary(run.summary);
  Markup cards;
  if (plan) {
    cards += plan_card(plan);
    cards += memory_card(plan);
  }
  cards += timing_card(summary);
  if (plan) cards += pipeline_card(plan);
  cards += deck_card(run.deck);
  cards += jobs_card(run.history.jobs);
  std::vector<double> loads;
  for (const Field& load : summary["expert_loads"].items()) loads.push_back(load.number());
  Markup curves = curve_cards(run.history);
  curves += expert_load_card(loads);
  const Markup body("{}<main>{}<div class='cards'>\n{}</div>{}<div class='cards'>\n{}</div></main>", heading(run),
                    result_tiles(run), curves, channel_cards(run), cards);
  return page(run.name, body).html();
}
