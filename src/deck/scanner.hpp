#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "tessera/deck/keys.hpp"

namespace tessera::deck {

inline constexpr size_t largest_deck = size_t{1} << 20;
inline constexpr const char* command_line = "command line";

// How messages speak of one kind of file.
struct IniKind {
  std::string_view noun, example_section;
};

// A section's heading, which has no key, or an assignment. Names are in lower case.
struct IniLine {
  std::string section, key, value, origin, comment;
};

void scan_ini(std::string_view text, const std::string& file, const IniKind& kind,
              const std::function<void(const IniLine&)>& visit);

struct Assignment {
  std::string key;
  std::string value;  // As written, quotes included, without its comment.
  std::string origin;
  std::string comment;  // With its # or ;.
};

struct ScannedDeck {
  std::vector<Assignment> assignments;
  std::vector<IniLine> layers;  // The headings of [layer.NAME] sections.
};

// Splits INI text into assignments. `file` names the text in messages.
ScannedDeck scan_deck(std::string_view text, const std::string& file, std::span<const Key> of_layers);

// KEY=VALUE, where no comment can follow.
Assignment scan_override(std::string_view text);

}  // namespace tessera::deck
