#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "history.hpp"
#include "markup.hpp"

namespace tessera::report {

struct Curve {
  const Series* series;
  std::string name;
  std::string look;  // Its classes in the style sheet.
  Markup key;        // Its entry in the legend.
};

// Of the vertical axis. Only `fitted` may be logarithmic.
enum class Range : uint8_t { fitted, linear, from_zero, fraction };

// The horizontal axis.
struct Extent {
  double first = 0, last = 1;
  const char* unit = "step";
  bool logarithmic = false;
  std::vector<int64_t> restarts;
};

// Its size does not grow with the points. Empty if no curve has any.
Markup plot_card(std::string_view title, const Extent& extent, Range range, std::vector<Curve> curves);

}  // namespace tessera::report
