#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "../command.hpp"
#include "count_option.hpp"
#include "tessera/pipeline/chart.hpp"

namespace tessera::cli {
namespace {

constexpr int chart_columns = 120;

ExitStatus show_schedule(const Arguments& arguments) {
  const ScheduleRequest request{keyword(arguments.positional[0]), given_count(arguments, "stages").value(),
                                given_count(arguments, "microbatches").value(),
                                given_count(arguments, "virtual-stages")};
  const Schedule schedule = make_schedule(request);
  const ScheduleFigures figures = figures_of(schedule);
  if (arguments.options.contains("json")) {
    const nlohmann::ordered_json document = {{"schedule", request.name},
                                             {"devices", request.ranks},
                                             {"virtual_stages", schedule.stages / request.ranks},
                                             {"microbatches", request.microbatches},
                                             {"makespan", figures.makespan},
                                             {"bubble", figures.bubble},
                                             {"peak_activations", figures.peak_activations}};
    fmt::print("{}\n", document.dump(2));
    return ExitStatus::finished;
  }
  fmt::print("{}\nF forward, {}, each with its microbatch; . idle\n", draw_chart(schedule, chart_columns),
             schedule.splits_backward() ? "I input gradient, W weight gradient" : "B backward");
  fmt::print("makespan          {:.10g}\nbubble            {:.1f}%\npeak activations  {:g}\n", figures.makespan,
             100 * figures.bubble, fmt::join(figures.peak_activations, ", "));
  return ExitStatus::finished;
}

const std::string summary = fmt::format("Draw a pipeline schedule: {}.", fmt::join(schedule_names(), ", "));

const Registration schedule_command({
    .name = "schedule",
    .summary = summary.c_str(),
    .positional = {"NAME"},
    .options = {{"stages", "P", "The ranks in the pipeline. On each, forward costs 1 and backward 2", true},
                {"microbatches", "M", "The microbatches in a step", true},
                {"virtual-stages", "V", "Stages on each rank, for interleaved (default 2) and fill_drain (default 1)"},
                {"json", nullptr, "Print one JSON document, without the chart"}},
    .run = show_schedule,
});

}  // namespace
}  // namespace tessera::cli
