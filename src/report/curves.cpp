#include "curves.hpp"

#include <algorithm>
#include <functional>
#include <limits>
#include <map>
#include <set>

#include "plot.hpp"

namespace tessera::report {
namespace {

// If one run ends this much earlier than another, a linear axis would leave it only a few pixels.
constexpr double logarithmic_length_ratio = 20;

Curve named_curve(const std::string& name, const Series& series, size_t look) {
  return {&series, name, line_look(look), line_key(look, name)};
}

Extent steps_of(const History& history) {
  Extent extent{.first = static_cast<double>(history.first_step - 1), .last = static_cast<double>(history.last_step)};
  for (const JobStart& job : history.jobs) {
    if (job.after_step < history.first_step || job.after_step > history.last_step) continue;
    extent.restarts.push_back(job.after_step);
  }
  return extent;
}

Extent extent_around(const std::vector<Curve>& curves, const char* unit) {
  double first = std::numeric_limits<double>::infinity(), earliest_end = first, last = 1;
  for (const Curve& curve : curves) {
    if (curve.series->empty()) continue;
    first = std::min(first, curve.series->front().step);
    earliest_end = std::min(earliest_end, curve.series->back().step);
    last = std::max(last, curve.series->back().step);
  }
  if (last > logarithmic_length_ratio * earliest_end) return {first, last, unit, true, {}};
  return {first < last / 2 ? 0 : first - 1, last, unit, false, {}};
}

// The points have the tokens seen in place of the step.
Series by_tokens(const Series& series, const Series& tokens_seen) {
  Series moved;
  for (const Point& point : series) {
    const auto tokens = std::ranges::lower_bound(tokens_seen, point.step, {}, &Point::step);
    if (tokens == tokens_seen.end() || tokens->step != point.step || tokens->value < 1) continue;
    if (moved.empty() || tokens->value > moved.back().step) moved.push_back({tokens->value, point.value});
  }
  return moved;
}

}  // namespace

Markup curve_cards(const History& history) {
  if (history.last_step == 0) return card("Loss", remark("No step has been recorded."), true);
  const Extent steps = steps_of(history);
  const auto both = [&](const char* title, Range range, const Series& training, const Series& validation) {
    return plot_card(title, steps, range,
                     {named_curve("training", training, 0), named_curve("validation", validation, 1)});
  };
  std::vector<Curve> sets;
  sets.reserve(history.validation_losses.size());
  for (const Series& series : history.validation_losses) {
    sets.push_back(named_curve(fmt::format("entry {}", sets.size() + 1), series, sets.size()));
  }
  Markup cards = both("Loss", Range::fitted, history.loss, history.validation_loss);
  cards += plot_card("Validation loss of each entry", steps, Range::fitted, sets);
  cards += both("Accuracy", Range::fraction, history.accuracy, history.validation_accuracy);
  cards += both("Margin", Range::linear, history.margin, history.validation_margin);
  cards += plot_card("Z-loss", steps, Range::fitted, {named_curve("training", history.z_loss, 0)});
  cards += plot_card("Balance loss", steps, Range::linear, {named_curve("training", history.balance_loss, 0)});
  cards += plot_card("Busiest expert", steps, Range::from_zero,
                     {named_curve("its tokens over the mean", history.expert_load, 4)});
  cards += plot_card("Gradient norm", steps, Range::fitted, {named_curve("before clipping", history.grad_norm, 3)});
  cards +=
      plot_card("Throughput", steps, Range::from_zero,
                {history.tokens_per_second.empty() ? named_curve("samples a second", history.samples_per_second, 2)
                                                   : named_curve("tokens a second", history.tokens_per_second, 2)});
  return cards +=
         plot_card("Learning rate", steps, Range::from_zero, {named_curve("of each step", history.learning_rate, 5)});
}

Markup expert_load_card(const std::vector<double>& loads) {
  Series series;
  for (const double load : loads) series.push_back({static_cast<double>(series.size() + 1), load});
  const Extent layers{.last = static_cast<double>(std::max<size_t>(loads.size(), 1)), .unit = "sparse layer"};
  return plot_card("Busiest expert of each layer", layers, Range::from_zero,
                   {named_curve("its tokens over the mean, in the last steps", series, 4)});
}

Markup overlaid_cards(std::span<const Run> runs) {
  Markup cards;
  const auto overlay = [&](std::string_view title, Range range, const auto& series_of, const char* unit = "step") {
    std::vector<Curve> curves;
    for (size_t index = 0; index < runs.size(); ++index) {
      const Run& run = runs[index];
      curves.push_back(
          {&std::invoke(series_of, run.history), run.name, run_look(index), run_key(index, run.name, runs.size())});
    }
    cards += plot_card(title, extent_around(curves, unit), range, curves);
  };
  const Series none;
  size_t sets = 0;
  bool all_have_tokens = true;
  std::set<double> tokens_a_step;
  std::map<const History*, Series> loss_by_tokens;
  for (const Run& run : runs) {
    const History& history = run.history;
    sets = std::max(sets, history.validation_losses.size());
    if (history.tokens_per_second.empty() && !history.samples_per_second.empty()) all_have_tokens = false;
    loss_by_tokens[&history] = by_tokens(history.loss, history.tokens_seen);
    if (const Series& seen = history.tokens_seen; !seen.empty())
      tokens_a_step.insert(seen.back().value / seen.back().step);
  }
  overlay("Training loss", Range::fitted, &History::loss);
  overlay("Validation loss", Range::fitted, &History::validation_loss);
  // With equal batches it would repeat the first plot.
  if (tokens_a_step.size() > 1) {
    overlay(
        "Training loss by tokens", Range::fitted,
        [&](const History& history) -> const Series& { return loss_by_tokens.at(&history); }, "tokens seen");
  }
  for (size_t set = 0; set < sets; ++set) {
    overlay(fmt::format("Validation loss of entry {}", set + 1), Range::fitted,
            [&](const History& history) -> const Series& {
              return set < history.validation_losses.size() ? history.validation_losses[set] : none;
            });
  }
  overlay("Training accuracy", Range::fraction, &History::accuracy);
  overlay("Validation accuracy", Range::fraction, &History::validation_accuracy);
  overlay("Training margin", Range::linear, &History::margin);
  overlay("Validation margin", Range::linear, &History::validation_margin);
  overlay("Z-loss", Range::fitted, &History::z_loss);
  overlay("Balance loss", Range::linear, &History::balance_loss);
  overlay("Busiest expert", Range::from_zero, &History::expert_load);
  overlay("Gradient norm", Range::fitted, &History::grad_norm);
  overlay("Tokens a second", Range::from_zero, &History::tokens_per_second);
  if (!all_have_tokens) overlay("Samples a second", Range::from_zero, &History::samples_per_second);
  overlay("Learning rate", Range::from_zero, &History::learning_rate);
  return cards.empty() ? card("Loss", remark("No step has been recorded."), true) : cards;
}

}  // namespace tessera::report
