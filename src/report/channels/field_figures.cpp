#include "field_figures.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "bitmap.hpp"

namespace tessera::report {
namespace {

using Cells = std::vector<double>;
using Stops = std::array<Rgb, 5>;

constexpr Stops value_stops = {
    {{68, 1, 84}, {59, 82, 139}, {33, 145, 140}, {94, 201, 98}, {253, 231, 37}}};  // Viridis.
constexpr Stops error_stops = {{{24, 79, 162}, {116, 169, 219}, {250, 250, 250}, {240, 143, 110}, {170, 20, 40}}};
constexpr Rgb unscored_grey = {137, 146, 163};
constexpr int shades = 129;  // Odd, so that an error of 0 has the middle one.
constexpr double curve_width = 512, curve_height = 200, curve_margin = 4;

struct Scale {
  double low = HUGE_VAL, high = -HUGE_VAL;

  void cover(const Cells& cells) {
    for (const double value : cells) low = std::fmin(low, value), high = std::fmax(high, value);
  }
  double share(double value) const { return high > low ? (value - low) / (high - low) : 0.5; }

  // With digits enough to tell the ends apart, however large their mean.
  std::string label(double value) const {
    const double ratio = high > low ? std::max(std::abs(low), std::abs(high)) / (high - low) : 1;
    return fmt::format("{:.{}g}", value + 0.0,
                       4 + static_cast<int>(std::clamp(std::ceil(std::log10(ratio)), 0.0, 12.0)));
  }
};

std::string image_of(const Cells& cells, int64_t width, const Scale& scale, const Stops& stops) {
  std::vector<Rgb> palette(shades + 1, unscored_grey);
  for (int shade = 0; shade < shades; ++shade) {
    const double place = shade * 4.0 / (shades - 1);
    const int stop = std::min(static_cast<int>(place), 3);
    std::ranges::transform(stops.at(stop), stops.at(stop + 1), palette[shade].begin(), [&](double from, double to) {
      return static_cast<uint8_t>(std::lround(std::lerp(from, to, place - stop)));
    });
  }
  std::vector<uint8_t> pixels(cells.size());
  std::ranges::transform(cells, pixels.begin(), [&](double value) {
    return static_cast<uint8_t>(std::isnan(value) ? shades : std::lround(scale.share(value) * (shades - 1)));
  });
  return bitmap_address(pixels, width, palette);
}

Markup picture_of(std::string_view name, const std::string& address, double height) {
  return Markup(
      "<svg viewBox='0 0 100 {0:.1f}' role='img' aria-label='{1}'>"
      "<image width='100' height='{0:.1f}' preserveAspectRatio='none' href='{2}'/></svg>",
      height, name, address);
}

Markup colour_bar(const Scale& scale, const Stops& stops, bool shared) {
  Cells ramp(shades);
  std::iota(ramp.begin(), ramp.end(), 0);
  return Markup("<div class='scale{}'><span>{}</span><span>{}</span>{}</div>", shared ? " shared" : "",
                scale.label(scale.low), scale.label(scale.high),
                picture_of("scale", image_of(ramp, shades, {0, shades - 1}, stops), shared ? 2.5 : 5));
}

// A grid keeps its proportions, unless it would become a sliver.
Markup images(const ChannelRecord& record, const FieldPicture& picture, const Cells& prediction, const Scale& values,
              const Scale& errors) {
  const auto rows = static_cast<double>(record.grid[record.grid.size() - 2]);
  const double height = 100 * std::clamp(rows / static_cast<double>(record.grid.back()), 0.25, 2.0);
  const auto figure = [&](const char* name, const Cells& cells, const Scale& scale, const Stops& stops) {
    return Markup("<div>{}{}</div>\n", name,
                  picture_of(name, image_of(cells, record.picture_shape().back(), scale, stops), height));
  };
  return Markup("<div class='field'>{}{}{}{}{}</div>\n", figure("truth", picture.truth, values, value_stops),
                figure("prediction", prediction, values, value_stops),
                figure("error", picture.error, errors, error_stops), colour_bar(values, value_stops, true),
                colour_bar(errors, error_stops, false));
}

// It breaks off at cells that are not scored. Each piece starts with a step of no length, which shows a lone cell.
Markup line_of(const Cells& cells, const Scale& scale, int colour) {
  const double step = curve_width / static_cast<double>(cells.size());
  Markup path;
  for (size_t cell = 0; cell < cells.size(); ++cell) {
    if (std::isnan(cells[cell])) continue;
    const Markup point("{:.1f},{:.1f}", (static_cast<double>(cell) + 0.5) * step,
                       std::lerp(curve_height - curve_margin, curve_margin, scale.share(cells[cell])));
    path += cell == 0 || std::isnan(cells[cell - 1]) ? Markup("M{}h0", point) : Markup("L{}", point);
  }
  return Markup("<path class='curve c{}' d='{}'/>", colour, path);
}

Markup curves(const FieldPicture& picture, const Cells& prediction, const Scale& values, const Scale& errors) {
  const double step = curve_width / static_cast<double>(prediction.size());
  Markup gaps;
  for (size_t cell = 0; cell < prediction.size(); ++cell) {
    if (std::isnan(prediction[cell]))
      gaps += Markup("M{0:.2f} 0h{1:.2f}v{2}h-{1:.2f}z", static_cast<double>(cell) * step, step, curve_height);
  }
  const auto figure = [&](const Markup& legend, const char* name, const Scale& scale, const Markup& lines) {
    return Markup(
        "<div>{}<span class='end'>{}</span><svg viewBox='0 0 {} {}' role='img' aria-label='{}'>"
        "<path class='gap' d='{}'/>{}</svg><span class='end'>{}</span></div>\n",
        legend, scale.label(scale.high), curve_width, curve_height, name, gaps, lines, scale.label(scale.low));
  };
  return Markup("<div class='field lines'>{}{}</div>\n",
                figure(swatch(0, "truth") += swatch(1, "prediction"), "truth and prediction", values,
                       line_of(picture.truth, values, 0) += line_of(prediction, values, 1)),
                figure(swatch(4, "error"), "error", errors,
                       Markup("<path class='grid' d='M0 {}H{}'/>{}", curve_height / 2, curve_width,
                              line_of(picture.error, errors, 4))));
}

}  // namespace

Markup field_figures(const ChannelRecord& record, const FieldPicture& picture) {
  Cells prediction(picture.truth.size());
  std::ranges::transform(picture.truth, picture.error, prediction.begin(), std::plus());
  if (std::ranges::all_of(prediction, [](double value) { return std::isnan(value); }))
    return remark("Every cell here is missing or masked.");
  Scale values, errors;
  values.cover(picture.truth);
  values.cover(prediction);
  errors.cover(picture.error);
  errors.high = std::max(errors.high, -errors.low);
  errors.low = -errors.high;
  return record.grid.size() == 1 ? curves(picture, prediction, values, errors)
                                 : images(record, picture, prediction, values, errors);
}

}  // namespace tessera::report
