#include "tessera/pipeline/chart.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "tessera/pipeline/timeline.hpp"

namespace tessera {
namespace {

constexpr int64_t most_cells = 100'000;

// A tick is one stage's forward pass, and a rank's share of the model is this many stages.
double ticks_per_unit(const Schedule& schedule) {
  return static_cast<double>(schedule.stages) / static_cast<double>(schedule.actions.size());
}

int digits(size_t number) { return static_cast<int>(std::to_string(number).size()); }

struct Row {
  std::string label, cells;
};

// By stage. A row is blank while the rank works on another.
std::map<int, std::string> draw_rank(const std::vector<Action>& actions, const std::vector<Span>& spans, int64_t ticks,
                                     int cell) {
  std::string background;
  for (int64_t tick = 0; tick < ticks; ++tick) background += fmt::format("{:<{}}", '.', cell);
  for (const Span& span : spans)
    std::fill(background.begin() + span.start * cell, background.begin() + span.finish * cell, ' ');
  std::map<int, std::string> rows;
  for (size_t index = 0; index < actions.size(); ++index) {
    const auto [pass, stage, microbatch] = actions[index];
    const auto [start, finish] = spans[index];
    std::string text = fmt::format("{}{}", letter_of(pass), microbatch);
    if (finish - start > 1) text.resize((finish - start) * cell - 1, '-');
    rows.try_emplace(stage, background).first->second.replace(start * cell, text.size(), text);
  }
  return rows;
}

std::string line(const std::string& label, const std::string& cells) {
  const std::string text = label + cells;
  return text.substr(0, text.find_last_not_of(' ') + 1) + '\n';
}

}  // namespace

ScheduleFigures figures_of(const Schedule& schedule) {
  const auto ticks = static_cast<double>(makespan(timeline(schedule, nominal_ticks)));
  const double available = ticks * static_cast<double>(schedule.actions.size());
  double idle = available;
  for (const std::vector<Action>& own : schedule.actions) {
    for (const Action& action : own) idle -= static_cast<double>(nominal_ticks(action));
  }
  ScheduleFigures figures{.makespan = ticks / ticks_per_unit(schedule), .bubble = idle / available};
  for (const int peak : peak_activations(schedule)) figures.peak_activations.push_back(peak / ticks_per_unit(schedule));
  return figures;
}

std::string draw_chart(const Schedule& schedule, int columns) {
  const std::vector<std::vector<Span>> spans = timeline(schedule, nominal_ticks);
  const int64_t ticks = makespan(spans);
  if (ticks * schedule.stages > most_cells) {
    return fmt::format("The chart is left out: {} stages by {} cells of time are past the limit of {} cells.\n",
                       schedule.stages, ticks, most_cells);
  }

  const int cell = digits(schedule.microbatches - 1) + 2;
  std::vector<Row> rows;
  for (size_t rank = 0; rank < spans.size(); ++rank) {
    std::string name = fmt::format("rank {:<{}}", rank, digits(spans.size() - 1));
    for (auto& [stage, cells] : draw_rank(schedule.actions[rank], spans[rank], ticks, cell)) {
      rows.push_back({fmt::format("{} stage {:<{}} | ", name, stage, digits(schedule.stages - 1)), std::move(cells)});
      name.assign(name.size(), ' ');
    }
  }

  const int margin = static_cast<int>(rows.front().label.size());
  const int64_t panel_ticks = std::max((columns - margin) / cell, 1);
  std::string chart;
  for (int64_t first = 0; first < ticks; first += panel_ticks) {
    const auto time = [&](int64_t tick) {
      return static_cast<double>(std::min(tick, ticks)) / ticks_per_unit(schedule);
    };
    chart += fmt::format("{}time {:g} to {:g}\n", first == 0 ? "" : "\n", time(first), time(first + panel_ticks));
    for (const Row& row : rows) chart += line(row.label, row.cells.substr(first * cell, panel_ticks * cell));
  }
  return chart;
}

}  // namespace tessera
