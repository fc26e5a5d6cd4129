#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Figures with units, as data sheets give them, in a file with the deck's syntax.
namespace tessera {

// In bytes, operations and seconds.
enum class Dimension : uint8_t { keyword, count, share, size, bandwidth, rate, time };

struct FigureKey {
  std::string_view name;  // With its section. Keys of one section are adjacent.
  Dimension dimension{};
  bool required = false;
  std::vector<std::string_view> keywords;

  std::string_view section() const { return name.substr(0, name.find('.')); }
  std::string_view leaf() const { return name.substr(name.find('.') + 1); }
};

struct Figure {
  double value = 0;
  std::string origin;   // File and line.
  std::string keyword;  // In place of a value, for Dimension::keyword.
};

using Figures = std::map<std::string_view, Figure>;

// Refuses a key that is unknown, repeated or missing, and a bad value. Messages call the text a `noun` named `file`.
Figures parse_figures(std::string_view text, const std::string& file, std::string_view noun,
                      std::span<const FigureKey> keys);

// A number to four digits, with the unit that suits it: 3.35 TB/s.
std::string format_figure(double value, Dimension dimension);

}  // namespace tessera
