#include "plot.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace tessera::report {
namespace {

constexpr double width = 540, height = 250;
constexpr double right = width - 22, top = 10, bottom = height - 42;
constexpr double letter_width = 9;  // Of the larger type that a narrow screen gets.
constexpr size_t most_points = 470, fewest_points = 60, most_dots = 40;
constexpr size_t most_points_in_all = 2000;
constexpr size_t most_restart_lines = 12, most_bands = 4;  // More would hide the curves.
constexpr double logarithmic_ratio = 100;

// Such as 0.25, 150, 12.5k or 3e-07.
std::string format_number(double value) {
  const double size = std::abs(value);
  for (const auto& [unit, letter] : {std::pair(1e3, 'k'), {1e6, 'M'}, {1e9, 'B'}, {1e12, 'T'}}) {
    if (size >= unit && size < 1e3 * unit) return fmt::format("{:.4g}{}", value / unit, letter);
  }
  return fmt::format("{:.4g}", value);
}

// 1, 2 or 5 times a power of ten, which cuts the span into at most six parts.
double tick_spacing(double span) {
  const double power = std::pow(10, std::floor(std::log10(span / 6)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power * 6 >= span) return factor * power;
  }
  return 10 * power;
}

// Its ends and spacing are powers of ten if it is logarithmic.
struct Axis {
  double low = 0, high = 1, spacing = 0.2;
  bool logarithmic = false;
  bool foot_is_zero = false;  // Of a logarithmic one.

  double share(double value) const {
    if (logarithmic && value <= 0) return 0;
    return ((logarithmic ? std::log10(value) : value) - low) / (high - low);
  }

  std::vector<double> ticks() const {
    std::vector<double> values;
    constexpr double slack = 1e-6;
    const auto last = static_cast<int64_t>(std::floor(high / spacing + slack));
    for (auto index = static_cast<int64_t>(std::ceil(low / spacing - slack)); index <= last; ++index) {
      const double place = static_cast<double>(index) * spacing;
      values.push_back(logarithmic ? std::pow(10, place) : place);
    }
    if (foot_is_zero) values.front() = 0;
    return values;
  }
};

Axis axis_around(double low, double high, bool logarithmic) {
  const double spacing = std::max(tick_spacing(high - low), logarithmic ? 1.0 : 0.0);
  return {std::floor(low / spacing) * spacing, std::ceil(high / spacing) * spacing, spacing, logarithmic};
}

Axis value_axis(const std::vector<Curve>& curves, Range range) {
  double low = std::numeric_limits<double>::infinity(), least_positive = low, high = -low;
  for (const Curve& curve : curves) {
    for (const Point& point : *curve.series) {
      low = std::min(low, point.value);
      high = std::max(high, point.value);
      if (point.value > 0) least_positive = std::min(least_positive, point.value);
    }
  }
  // A step without a scored target has a loss and a norm of 0, which must not decide the scale.
  if (range == Range::fitted && high > logarithmic_ratio * least_positive) {
    Axis axis = axis_around(std::log10(least_positive), std::log10(high), true);
    axis.foot_is_zero = low <= 0;
    if (axis.foot_is_zero) axis.low -= axis.spacing;
    return axis;
  }
  if (range == Range::from_zero || range == Range::fraction) low = std::min(low, 0.0);
  if (range == Range::fraction) high = std::max(high, 1.0);
  // A flat curve needs some height too.
  return axis_around(low, std::max(high, low + std::max(std::abs(low) / 20, 1e-12)), false);
}

Axis horizontal_axis(const Extent& extent) {
  const double low = extent.logarithmic ? std::log10(extent.first) : extent.first;
  const double high = extent.logarithmic ? std::log10(extent.last) : extent.last;
  return {low, high, std::max(tick_spacing(high - low), 1.0), extent.logarithmic};
}

class Plot {
 public:
  Plot(const Extent& extent, Range range, const std::vector<Curve>& curves)
      : steps_(horizontal_axis(extent)),
        values_(value_axis(curves, range)),
        range_(range),
        points_(std::clamp(most_points_in_all / curves.size(), fewest_points, most_points)),
        banded_(curves.size() <= most_bands) {
    for (const double value : values_.ticks()) {
      left_ = std::max(left_, 10 + letter_width * static_cast<double>(label(value).size()));
    }
  }

  bool logarithmic() const { return values_.logarithmic; }

  Markup axes(const char* unit) const {
    Markup drawn;
    for (const double value : values_.ticks()) {
      drawn +=
          Markup("<path class='grid' d='M{0} {1:.1f}H{2}'/><text class='end' x='{3}' y='{1:.1f}' dy='4'>{4}</text>\n",
                 left_, y(value), right, left_ - 8, label(value));
    }
    // A branch may begin late and be short, and then its ticks differ only in their last digits.
    const bool in_full = steps_.spacing < steps_.high / 100;
    for (const double step : steps_.ticks()) {
      drawn += Markup("<path class='grid' d='M{0:.1f} {1}v5'/><text x='{0:.1f}' y='{2}'>{3}</text>\n", x(step), bottom,
                      bottom + 20, in_full ? fmt::format("{:.0f}", step) : format_number(step));
    }
    return drawn += Markup("<text x='{}' y='{}'>{}{}</text>\n", (left_ + right) / 2, height - 5, unit,
                           steps_.logarithmic ? " (logarithmic)" : "");
  }

  // Lines across the plot, or ticks along its top.
  Markup restarts(const std::vector<int64_t>& steps, bool ticks) const {
    Markup drawn;
    double previous = 0;
    for (const int64_t step : steps) {
      const double place = x(static_cast<double>(step));
      if (place - previous < 2) continue;
      previous = place;
      drawn += Markup("<path class='restart' d='M{:.1f} {}V{}'><title>restart after step {}</title></path>\n", place,
                      ticks ? top - 7 : top, ticks ? top : bottom, step);
    }
    return drawn;
  }

  // A long series becomes the means of runs of points, in a band between their extremes, so that no spike is lost.
  Markup curve(const Curve& curve) const {
    const Series& series = *curve.series;
    const bool thinned = series.size() > points_;
    Markup line, dots;
    std::string upper, lower;
    for (size_t begin = 0, end = 0; begin < series.size(); begin = end) {
      ++end;
      while (thinned && end < series.size() && strip(series[end]) == strip(series[begin])) ++end;
      double sum = 0, least = series[begin].value, most = least;
      for (size_t point = begin; point < end; ++point) {
        sum += series[point].value;
        least = std::min(least, series[point].value);
        most = std::max(most, series[point].value);
      }
      const double place = x((series[begin].step + series[end - 1].step) / 2);
      const double mean = sum / static_cast<double>(end - begin);
      line += Markup("{:.1f},{:.1f} ", place, y(mean));
      upper += fmt::format("{:.1f},{:.1f} ", place, y(most));
      lower.insert(0, fmt::format("{:.1f},{:.1f} ", place, y(least)));
      // A curve within one strip would have no length. Many curves' dots would hide them.
      if (end - begin < series.size() && (series.size() > most_dots || !banded_)) continue;
      dots += Markup("<circle cx='{:.1f}' cy='{:.1f}' r='3'><title>{} at {:.0f}: {:.6g}</title></circle>", place,
                     y(mean), curve.name, series[begin].step, mean);
    }
    const Markup band = thinned && banded_ ? Markup("<polygon class='band' points='{}{}'/>", upper, lower) : Markup();
    return Markup("<g class='{}'><title>{}</title>{}<polyline class='curve' points='{}'/>{}</g>\n", curve.look,
                  curve.name, band, line, dots);
  }

 private:
  double x(double step) const { return left_ + (right - left_) * steps_.share(step); }
  double y(double value) const { return bottom - (bottom - top) * values_.share(value); }
  // The plot's width is cut into strips, each of which gives a long series one point.
  double strip(const Point& point) const { return std::ceil(static_cast<double>(points_) * steps_.share(point.step)); }
  std::string label(double value) const {
    if (range_ == Range::fraction) return format_number(100 * value) + "%";
    // Otherwise 0.0001 would stand beside 5e-05.
    if (values_.logarithmic || values_.spacing >= 1e-4 || value == 0 || std::abs(value) >= 1e-3)
      return format_number(value);
    std::string text = fmt::format("{:.3e}", value);
    const size_t exponent = text.find('e'), end = text.find_last_not_of("0.", exponent - 1) + 1;
    return text.erase(end, exponent - end);
  }

  Axis steps_, values_;
  Range range_;
  size_t points_;
  bool banded_;
  double left_ = 46;
};

}  // namespace

Markup plot_card(std::string_view title, const Extent& extent, Range range, std::vector<Curve> curves) {
  std::erase_if(curves, [](const Curve& curve) { return curve.series->empty(); });
  if (curves.empty()) return {};
  const Plot plot(extent, range, curves);
  const bool ticks = extent.restarts.size() > most_restart_lines;
  Markup legend, lines;
  for (const Curve& curve : curves) {
    legend += curve.key;
    lines += plot.curve(curve);
  }
  if (!extent.restarts.empty())
    legend += Markup("<span class='remark key'>{}: restarts</span> ", ticks ? "ticks above" : "dashed");
  if (plot.logarithmic()) legend += Markup("<span class='remark key'>logarithmic scale</span>");
  return card(title, Markup("{}<svg class='plot' viewBox='0 0 {} {}' role='img' aria-label='{} by {}'>\n{}{}{}</svg>",
                            legend, width, height, title, extent.unit, plot.axes(extent.unit),
                            plot.restarts(extent.restarts, ticks), lines));
}

}  // namespace tessera::report
