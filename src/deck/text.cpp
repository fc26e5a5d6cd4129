#include "text.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <boost/locale/encoding_utf.hpp>

namespace tessera::deck {
namespace {

constexpr size_t longest_excerpt = 100;

// Without the bytes that are not UTF-8.
template <class Letter>
std::basic_string<Letter> decoded(std::string_view text) {
  return boost::locale::conv::utf_to_utf<Letter>(text.data(), text.data() + text.size());
}

// Insertions, deletions, substitutions and swaps of neighbours.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector cost(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      size_t& best = cost[i][j];
      best = std::max(i, j);
      if (i == 0 || j == 0) continue;
      best = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1, cost[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) best = std::min(best, cost[i - 2][j - 2] + 1);
    }
  }
  return cost.back().back();
}

std::string initials(std::string_view name) {
  std::string letters;
  for (size_t i = 0; i < name.size(); ++i) {
    if (i == 0 || name[i - 1] == '_') letters += name[i];
  }
  return letters;
}

// From 0, the same, to 1. Shortened names (`warmup`, `lr`) count as fairly close.
double difference(std::string_view word, std::string_view candidate) {
  const auto longer = static_cast<double>(std::max(word.size(), candidate.size()));
  const double edits = static_cast<double>(edit_distance(word, candidate)) / longer;
  const bool part = word.size() > 2 && (candidate.find(word) != std::string::npos || word.ends_with(candidate));
  return part || (word.size() > 1 && word == initials(candidate)) ? std::min(edits, 0.3 + edits / 10) : edits;
}

}  // namespace

std::string_view trim(std::string_view text) {
  for (size_t before = std::string_view::npos; text.size() != before;) {
    before = text.size();
    for (const std::string_view space : {" ", "\t", "\r", "\n", "\f", "\xC2\xA0"}) {
      while (text.starts_with(space)) text.remove_prefix(space.size());
      while (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

std::string excerpt(std::string_view text) {
  size_t length = std::min(text.size(), longest_excerpt);
  while (length > 0 && length < text.size() && (text[length] & 0xC0) == 0x80) --length;  // Not within a character.
  std::string shown = "'";
  for (const char letter : text.substr(0, length)) {
    const auto code = static_cast<unsigned char>(letter);
    shown += code < ' ' ? fmt::format("\\x{:02x}", code) : std::string(1, letter);
  }
  return shown + (length < text.size() ? "...'" : "'");
}

std::string ascii_excerpt(std::string_view text) {
  const std::u32string letters = decoded<char32_t>(text);
  const auto other = std::ranges::find_if(letters, [](char32_t letter) { return letter > 0x7F; });
  if (other == letters.end()) return excerpt(text);
  return fmt::format("{} (with U+{:04X}, which is not ASCII)", excerpt(text), uint32_t{*other});
}

bool is_utf8(std::string_view text) { return decoded<char>(text) == text; }

std::string join(const std::vector<std::string_view>& words, std::string_view between, std::string_view before_last) {
  std::string text;
  for (size_t i = 0; i < words.size(); ++i) {
    if (i > 0) text += i + 1 == words.size() ? before_last : between;
    text += words[i];
  }
  return text;
}

std::string_view nearest(std::string_view word, const std::vector<std::string_view>& candidates) {
  std::string_view best;
  double least = 0.51;
  for (const std::string_view candidate : candidates) {
    if (const double found = difference(word.substr(0, longest_excerpt), candidate); found < least) {
      least = found;
      best = candidate;
    }
  }
  return best;
}

}  // namespace tessera::deck
