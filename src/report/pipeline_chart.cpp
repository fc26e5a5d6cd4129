#include "pipeline_chart.hpp"

#include <algorithm>
#include <array>

#include "tessera/core/error.hpp"
#include "tessera/pipeline/chart.hpp"
#include "tessera/pipeline/timeline.hpp"

namespace tessera::report {
namespace {

constexpr int most_forward_cells = 1024, most_stages = most_forward_cells / 2;
constexpr double width = 1120, left = 72, least_labelled_width = 15;

struct Look {
  const char* name;
  int colour;
};
constexpr std::array<Look, 4> looks = {
    {{"forward", 0}, {"backward", 2}, {"input gradient", 2}, {"weight gradient", 3}}};

const Look& look_of(Pass pass) { return looks.at(static_cast<size_t>(pass)); }

Markup draw(const Schedule& schedule) {
  const std::vector<std::vector<Span>> spans = timeline(schedule, nominal_ticks);
  const double tick = (width - left) / static_cast<double>(makespan(spans));
  const double row = spans.size() > 16 ? 15 : 28;
  Markup cells;
  for (size_t rank = 0; rank < spans.size(); ++rank) {
    const double y = row * static_cast<double>(rank), middle = y + row / 2 + 3;
    cells += Markup(
        "<text class='end' x='{}' y='{}'>rank {}</text><rect class='idle' x='{}' y='{}' width='{}' height='{}'/>\n",
        left - 8, middle, rank, left, y, width - left, row - 2);
    const std::vector<Action>& actions = schedule.actions[rank];
    for (size_t index = 0; index < actions.size(); ++index) {
      const Action& action = actions[index];
      const auto [start, finish] = spans[rank][index];
      const double x = left + tick * static_cast<double>(start), length = tick * static_cast<double>(finish - start);
      const bool pale = action.stage != actions.front().stage;
      cells += Markup(
          "<rect class='c{}' x='{:.1f}' y='{}' width='{:.2f}' height='{}' rx='2' "
          "opacity='{}'><title>{}</title></rect>\n",
          look_of(action.pass).colour, x, y, length - std::min(length / 8, 1.5), row - 2, pale ? 0.65 : 1,
          describe(action));
      if (length < least_labelled_width) continue;
      cells += Markup("<text class='cell' x='{:.1f}' y='{}'>{}</text>", x + length / 2, middle, action.microbatch);
    }
  }
  Markup legend;
  const auto name = [&](Pass pass) { legend += swatch(look_of(pass).colour, look_of(pass).name); };
  name(Pass::forward);
  name(schedule.splits_backward() ? Pass::input_gradient : Pass::backward);
  if (schedule.splits_backward()) name(Pass::weight_gradient);
  return Markup("{}<svg viewBox='0 0 {} {}' role='img' aria-label='Pipeline schedule'>\n{}</svg>\n", legend, width,
                row * static_cast<double>(spans.size()), cells);
}

}  // namespace

Markup pipeline_chart(ScheduleRequest request) {
  try {
    const int stages = stage_count(request), planned = request.microbatches;
    if (stages > most_stages) return remark(fmt::format("{} stages are too many to draw.", stages));
    request.microbatches = std::min(planned, most_forward_cells / stages);
    const Schedule schedule = make_schedule(request);
    std::string caption = fmt::format(
        "One step of {}, with each pass's microbatch. At nominal costs, where backward takes twice as long as forward, "
        "{:.1f}% of the time is idle.",
        request.name, 100 * figures_of(schedule).bubble);
    if (stages > request.ranks || request.name == "chimera") caption += " A rank's further stages are paler.";
    if (request.microbatches < planned) {
      caption += fmt::format(" This is for {} microbatches; the run has {}.", request.microbatches, planned);
    }
    return draw(schedule) += remark(caption);
  } catch (const Error& error) {
    return remark(fmt::format("The plan's schedule cannot be drawn: {}.", error.what()));
  }
}

}  // namespace tessera::report
