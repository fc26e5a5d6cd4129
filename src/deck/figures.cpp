#include "tessera/deck/figures.hpp"

#include <algorithm>

#include "quantities.hpp"
#include "scanner.hpp"
#include "tessera/core/error.hpp"
#include "text.hpp"

namespace tessera {
namespace {

using namespace deck;

struct Notation {
  std::string_view expected;
  double minimum, maximum;
  std::vector<Unit> units;    // Ascending.
  std::vector<Unit> aliases;  // Read, but never written.
};

Notation notation_of(Dimension dimension) {
  switch (dimension) {
    case Dimension::keyword:
    case Dimension::count: return {"a whole number from 1 to 65536", 1, 65536, {{"", 1}}};
    case Dimension::share: return {"a share from 0.001 to 1, such as 0.7 or 70%", 1e-3, 1, {{"", 1}}, {{"%", 0.01}}};
    case Dimension::size:
      return {"a size from 1 MB to 1 PB, such as 80 GB or 2 TiB",
              1e6,
              1e15,
              {{"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}}};
    case Dimension::bandwidth:
      return {"a bandwidth from 1 kB/s to 1000000 TB/s, such as 450 GB/s or 400 Gbit/s",
              1e3,
              1e18,
              {{"kB/s", 1e3}, {"MB/s", 1e6}, {"GB/s", 1e9}, {"TB/s", 1e12}},
              {{"MiB/s", 0x1p20},
               {"GiB/s", 0x1p30},
               {"TiB/s", 0x1p40},
               {"Mbit/s", 1e6 / 8},
               {"Gbit/s", 1e9 / 8},
               {"Tbit/s", 1e12 / 8}}};
    case Dimension::rate:
      return {"a rate from 1 MFLOP/s to 1000000 PFLOP/s, such as 990 TFLOP/s",
              1e6,
              1e21,
              {{"MFLOP/s", 1e6}, {"GFLOP/s", 1e9}, {"TFLOP/s", 1e12}, {"PFLOP/s", 1e15}},
              {{"MFLOPS", 1e6}, {"GFLOPS", 1e9}, {"TFLOPS", 1e12}, {"PFLOPS", 1e15}}};
    case Dimension::time:
      // The micro sign and the Greek letter look alike.
      return {"a time from 0 s to 60 s, such as 5 us or 0.2 ms",
              0,
              60,
              {{"ns", 1e-9}, {"us", 1e-6}, {"ms", 1e-3}, {"s", 1}},
              {{"\u00B5s", 1e-6}, {"\u03BCs", 1e-6}}};
  }
  return {};
}

std::optional<double> parse_number(std::string_view word, Dimension dimension, const Notation& notation) {
  if (dimension == Dimension::size) return parse_bytes(word);
  if (dimension == Dimension::count) return parse_count(word);
  if (word == "0") return 0;
  for (const auto* units : {&notation.units, &notation.aliases}) {
    for (const Unit& unit : *units) {
      if (!word.ends_with(lower_case(unit.name))) continue;
      if (const auto number = parse_real(trim(word.substr(0, word.size() - unit.name.size()))))
        return *number * unit.scale;
    }
  }
  return std::nullopt;
}

// Data sheets write Gb/s for bits, but other values here ignore letter case, so either reading could be 8 times off.
bool may_mean_bits(std::string_view text) {
  return text.ends_with("Mb/s") || text.ends_with("Gb/s") || text.ends_with("Tb/s");
}

std::string_view unquoted(std::string_view text) {
  const bool quoted = text.size() > 1 && is_quote(text.front()) && text.back() == text.front();
  return quoted ? trim(text.substr(1, text.size() - 2)) : text;
}

Figure read_figure(const FigureKey& key, std::string_view text, const std::string& origin) {
  const std::string found = fmt::format("{}: {} is {}", origin, key.name, ascii_excerpt(text));
  const std::string word = lower_case(unquoted(text));
  if (key.dimension == Dimension::keyword) {
    if (std::ranges::count(key.keywords, word) == 0) refuse("{}: expected {}", found, join(key.keywords, ", ", " or "));
    return {.origin = origin, .keyword = word};
  }
  if (key.dimension == Dimension::bandwidth && may_mean_bits(unquoted(text))) {
    refuse("{}: that may mean bits or bytes; write bits as in 400 Gbit/s, and bytes as in 50 GB/s", found);
  }
  const Notation notation = notation_of(key.dimension);
  const std::optional<double> number = parse_number(word, key.dimension, notation);
  if (number && *number >= notation.minimum && *number <= notation.maximum) return {*number, origin};
  refuse("{}: expected {}{}", found, notation.expected,
         word.find(',') == std::string::npos ? "" : ". Write a decimal point, not a comma, and do not group digits");
}

void check_section(const IniLine& line, std::string_view noun, std::span<const FigureKey> keys) {
  std::vector<std::string_view> sections;
  for (const FigureKey& key : keys) {
    if (key.section() == line.section) return;
    if (sections.empty() || sections.back() != key.section()) sections.push_back(key.section());
  }
  refuse("{}: unknown section {}; a {} has [{}]", line.origin, ascii_excerpt("[" + line.section + "]"), noun,
         join(sections, "], [", "] and ["));
}

const FigureKey& key_of(const IniLine& line, std::span<const FigureKey> keys) {
  if (line.section.empty()) refuse("{}: {} comes before any [section]", line.origin, ascii_excerpt(line.key));
  std::vector<std::string_view> leaves;
  for (const FigureKey& key : keys) {
    if (key.section() != line.section) continue;
    if (key.leaf() == line.key) return key;
    leaves.push_back(key.leaf());
  }
  const std::string_view guess = nearest(line.key, leaves);
  refuse("{}: unknown key {}; {}", line.origin, ascii_excerpt(line.section + "." + line.key),
         guess.empty() ? fmt::format("[{}] has {}", line.section, join(leaves, ", ", " and "))
                       : fmt::format("did you mean {}?", guess));
}

}  // namespace

Figures parse_figures(std::string_view text, const std::string& file, std::string_view noun,
                      std::span<const FigureKey> keys) {
  Figures figures;
  scan_ini(text, file, {noun, keys.front().section()}, [&](const IniLine& line) {
    if (line.key.empty()) return check_section(line, noun, keys);
    const FigureKey& key = key_of(line, keys);
    const auto [first, fresh] = figures.emplace(key.name, read_figure(key, line.value, line.origin));
    if (!fresh) refuse("{}: {} is repeated; it is first set at {}", line.origin, key.name, first->second.origin);
  });
  std::vector<std::string_view> missing;
  for (const FigureKey& key : keys) {
    if (key.required && !figures.contains(key.name)) missing.push_back(key.name);
  }
  if (!missing.empty()) refuse("{}: the {} lacks {}", file, noun, join(missing, ", ", " and "));
  return figures;
}

std::string format_figure(double value, Dimension dimension) {
  if (dimension == Dimension::count) return fmt::format("{:.0f}", value);
  const std::vector<Unit> units = notation_of(dimension).units;
  Unit best = units.front();
  for (const Unit& unit : units) {
    if (value >= unit.scale) best = unit;
  }
  return fmt::format("{:.4g}{}{}", value / best.scale, best.name.empty() ? "" : " ", best.name);
}

}  // namespace tessera
