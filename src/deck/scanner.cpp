#include "scanner.hpp"

#include "names.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/units.hpp"
#include "text.hpp"

namespace tessera::deck {
namespace {

constexpr size_t nowhere = std::string_view::npos;

void require_text(std::string_view text, const std::string& file, std::string_view noun) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    refuse("{}: the {} is saved as UTF-16; save it as UTF-8", file, noun);
  }
  if (text.find('\0') != nowhere) {
    refuse("{0}: the {1} holds zero bytes, so it is a binary file or UTF-16; a {1} is INI text in UTF-8", file, noun);
  }
  if (text.size() > largest_deck) {
    refuse("{}: a {} may have {} at most; is this the right file?", file, noun, format_bytes(largest_deck));
  }
}

std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
  text.remove_prefix(line.size());
  if (!text.empty()) text.remove_prefix(text.starts_with("\r\n") ? 2 : 1);
  return line;
}

// The line is trimmed. A quote opens only at the start of a value or of a list's item, so that a path may hold an
// apostrophe.
std::string_view without_comment(std::string_view line) {
  size_t item = nowhere;
  for (size_t i = 0; i < line.size(); ++i) {
    const char letter = line[i];
    if (letter == '#' || letter == ';') {
      const std::string_view before = trim(line.substr(0, i));
      if (i == 0 || before.size() < i) return before;
    } else if (letter == (item == nowhere ? '=' : ',')) {
      item = line.size() - trim(line.substr(i + 1)).size();
    } else if (i == item && is_quote(letter)) {
      i = line.find(letter, i + 1);
      if (i == nowhere) break;
    }
  }
  return line;
}

std::string scan_section(std::string_view line, const std::string& origin, std::string_view example) {
  if (line.find(']') != line.size() - 1) {
    refuse("{}: found {}; a section's line holds only its name in brackets, such as [{}]", origin, ascii_excerpt(line),
           example);
  }
  return lower_case(trim(line.substr(1, line.size() - 2)));
}

std::string key_of(std::string_view assignment) { return lower_case(trim(assignment.substr(0, assignment.find('=')))); }
std::string value_of(std::string_view assignment) {
  return std::string(trim(assignment.substr(assignment.find('=') + 1)));
}

bool is_assignment(std::string_view text) { return text.find('=') != nowhere && !text.starts_with('='); }

}  // namespace

void scan_ini(std::string_view text, const std::string& file, const IniKind& kind,
              const std::function<void(const IniLine&)>& visit) {
  require_text(text, file, kind.noun);
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  std::string section;
  for (int number = 1; !text.empty(); ++number) {
    const std::string_view whole = trim(take_line(text));
    const std::string_view line = without_comment(whole);
    if (line.empty()) continue;
    const std::string origin = fmt::format("{}:{}", file, number);
    if (!is_utf8(line)) refuse("{}: this line is not UTF-8; save the {} in that encoding", origin, kind.noun);
    if (line.front() == '[') {
      section = scan_section(line, origin, kind.example_section);
      visit({.section = section, .origin = origin});
    } else if (is_assignment(line)) {
      visit({section, key_of(line), value_of(line), origin, std::string(trim(whole.substr(line.size())))});
    } else {
      refuse("{}: found {}; a line is 'key = value', a [section] or a comment after # or ;", origin,
             ascii_excerpt(line));
    }
  }
}

ScannedDeck scan_deck(std::string_view text, const std::string& file, std::span<const Key> of_layers) {
  ScannedDeck scanned;
  scan_ini(text, file, {"deck", "model"}, [&](const IniLine& line) {
    if (line.key.empty() && line.section.starts_with(layer_prefix)) return scanned.layers.push_back(line);
    if (line.key.empty()) return require_section(line.section, line.origin);
    if (line.section.empty()) {
      refuse("{}: {} comes before any [section]; {}", line.origin, ascii_excerpt(line.key),
             key_advice(line.key, of_layers));
    }
    if (line.section.starts_with(layer_prefix) && line.key.find('.') != nowhere) {
      refuse("{}: unknown key {} in [{}]; a key in a section has no dot", line.origin, ascii_excerpt(line.key),
             line.section);
    }
    scanned.assignments.push_back({line.section + "." + line.key, line.value, line.origin, line.comment});
  });
  return scanned;
}

Assignment scan_override(std::string_view text) {
  if (!is_assignment(text)) {
    refuse("{}: found {}; an override is KEY=VALUE in one word, such as train.steps=100", command_line,
           ascii_excerpt(text));
  }
  return {key_of(text), value_of(text), command_line};
}

}  // namespace tessera::deck
