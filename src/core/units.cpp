#include "tessera/core/units.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace tessera {
namespace {

// Three significant digits in the largest unit that keeps the value at 1 or more.
std::string scaled(double value, double base, std::initializer_list<const char*> units) {
  const auto* unit = units.begin();
  for (; value >= base && unit + 1 != units.end(); ++unit) value /= base;
  if (unit == units.begin() || value >= 100) return fmt::format("{:.0f}{}", value, *unit);
  return fmt::format("{:.{}f}{}", value, value >= 10 ? 1 : 2, *unit);
}

}  // namespace

std::string format_bytes(int64_t bytes) {
  return scaled(static_cast<double>(bytes), 1024, {" B", " KiB", " MiB", " GiB", " TiB", " PiB"});
}

std::string format_count(double count) { return scaled(count, 1000, {"", "k", "M", "B", "T"}); }

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(std::min(seconds, 1e15));
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  if (whole < 86400) return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
  return fmt::format("{}d{:02}h", whole / 86400, whole / 3600 % 24);
}

std::string format_loss(double loss, int digits) {
  return loss == 0 || std::abs(loss) >= 0.1 ? fmt::format("{:.{}f}", loss, digits)
                                            : fmt::format("{:#.{}g}", loss, digits);
}

}  // namespace tessera
