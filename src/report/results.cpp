#include "results.hpp"

#include <algorithm>
#include <cmath>

#include "field.hpp"

namespace tessera::report {
namespace {

struct Figure {
  const char* name;
  std::string value;  // Empty if the run lacks it.
};

// With its zeros, so that 2.000 stands in line with 2.013.
std::string four_digits(double value) {
  return fmt::format(fmt::runtime(std::abs(value) < 1e3 ? "{:#.4g}" : "{:.3e}"), value);
}

// The table goes first, since it is newer than the summary while a job runs.
std::string last_loss(const Series& series, Field recorded) {
  if (!series.empty()) return four_digits(series.back().value);
  return recorded ? four_digits(recorded.number()) : "";
}

std::string percentage(double fraction) { return fmt::format("{:.1f}%", 100 * fraction); }

bool validation_rose_again(const Run& run) {
  const Series& losses = run.history.validation_loss;
  return std::ranges::any_of(losses, [&](const Point& point) { return point.value < losses.back().value; });
}

// Every run has the same names in the same order.
std::vector<Figure> results_of(const Run& run, bool with_lowest) {
  const History& history = run.history;
  const Field plan(run.plan), summary(run.summary);
  const std::string step = history.last_step > 0 ? std::to_string(history.last_step) : summary["step"].text();
  const Series& validation = history.validation_loss;
  const auto lowest = std::ranges::min_element(validation, {}, &Point::value);
  return {
      {"Step", step.empty() || !plan["steps"] ? step : fmt::format("{} of {}", step, plan["steps"].text())},
      {"Last loss", last_loss(history.loss, summary["loss"])},
      {"Validation loss", last_loss(validation, summary["validation_loss"])},
      {"Lowest validation loss",
       with_lowest && !validation.empty() ? fmt::format("{} at {:.0f}", four_digits(lowest->value), lowest->step) : ""},
      {"Best step", summary["best_step"].text()},
      {"Validation accuracy",
       history.validation_accuracy.empty() ? "" : percentage(history.validation_accuracy.back().value)},
      {"Validation margin", last_loss(history.validation_margin, {})},
      {"Tokens seen", history.tokens_seen.empty() ? "" : format_count(history.tokens_seen.back().value)},
      {"Median step", summary["step_seconds"].seconds()},
      {"MFU", summary["mfu"] ? percentage(summary["mfu"].number()) : ""},
      {"Parameters", plan["parameters"] ? format_count(plan["parameters"].number()) : ""},
      {"Ranks", plan["made_for"]["ranks"].text()}};
}

}  // namespace

int status_colour(const Run& run) {
  if (run.status == "failed" || run.status == "diverged") return 4;
  return run.status == "finished" && run.cause.empty() ? 2 : 1;
}

Markup result_tiles(const Run& run) {
  Markup all;
  for (const auto& [name, value] : results_of(run, validation_rose_again(run))) {
    if (!value.empty()) all += Markup("<div><dt>{}</dt><dd>{}</dd></div>\n", name, value);
  }
  return Markup("<dl class='tiles'>{}</dl>\n", all);
}

Markup results_card(std::span<const Run> runs) {
  std::vector<std::vector<Figure>> figures;
  const bool with_lowest = std::ranges::any_of(runs, validation_rose_again);
  for (const Run& run : runs) figures.push_back(results_of(run, with_lowest));
  std::vector<size_t> columns;
  Markup head, rows, causes;
  for (size_t column = 0; column < figures.front().size(); ++column) {
    if (std::ranges::all_of(figures, [&](const auto& row) { return row[column].value.empty(); })) continue;
    columns.push_back(column);
    head += Markup("<th class='number'>{}</th>", figures.front()[column].name);
  }
  for (size_t index = 0; index < runs.size(); ++index) {
    const Run& run = runs[index];
    Markup cells;
    for (const size_t column : columns) {
      const Figure& figure = figures[index][column];
      // A narrow screen has no room for the heads, so each cell carries its own.
      cells += Markup("<td class='number' data-name='{}'>{}</td>", figure.name, figure.value);
    }
    rows += Markup("<tr><td>{}</td><td class='outcome c{}'>{}</td>{}</tr>\n",
                   run_key(index, run.name, runs.size(), true), status_colour(run), run.status, cells);
    if (!run.cause.empty() && !run.summary.is_null()) causes += remark(fmt::format("{}: {}", run.name, run.cause));
    for (const std::string& omission : run.omissions) causes += remark(fmt::format("{}: {}.", run.name, omission));
  }
  return card("Results",
              Markup("<div class='results'><table><tr><th>Run</th><th>Status</th>{}</tr>\n{}</table></div>{}", head,
                     rows, causes),
              true);
}

}  // namespace tessera::report
