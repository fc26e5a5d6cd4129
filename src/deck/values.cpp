#include "values.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <utility>

#include "names.hpp"
#include "quantities.hpp"
#include "tessera/core/error.hpp"
#include "text.hpp"

namespace tessera::deck {
namespace {

constexpr std::string_view scalar_shape = "scalar";

bool is_free_text(ValueKind kind) {
  return kind == ValueKind::path || kind == ValueKind::paths || kind == ValueKind::names;
}

bool starts_with_typographic_quote(std::string_view text) {
  return text.starts_with("\u201C") || text.starts_with("\u2018") || text.starts_with("\u201E");
}

// A value as it was written, for messages about it.
struct Written {
  const Key& key;
  std::string_view text;
  const std::string& origin;

  [[noreturn]] void reject(std::string_view cause) const {
    refuse("{}: {} is {}: {}", origin, key.name, is_free_text(key.type.kind) ? excerpt(text) : ascii_excerpt(text),
           cause);
  }
  [[noreturn]] void reject_type(std::string_view advice) const {
    reject(fmt::format("expected {}{}{}", describe_values(key), advice.empty() ? "" : ". ", advice));
  }
};

// Without their quotes. Unless it is a list, the value is one item, commas and all.
std::vector<std::string> split_items(const Written& value, bool list) {
  if (const std::string_view text = trim(value.text); list && text.starts_with("[\"") && text.ends_with("\"]"))
    value.reject("write the list without brackets");
  std::vector<std::string> items;
  for (std::string_view rest = trim(value.text);; rest = trim(rest.substr(1))) {
    size_t end = list ? std::min(rest.find(','), rest.size()) : rest.size();
    std::string_view item = trim(rest.substr(0, end));
    if (!rest.empty() && is_quote(rest.front())) {
      end = rest.find(rest.front(), 1);
      if (end == std::string_view::npos) value.reject("the quote is not closed");
      item = rest.substr(1, end++ - 1);
    } else if (starts_with_typographic_quote(item)) {
      value.reject("these are typographic quotes; use straight ones or none");
    }
    if (trim(item).empty()) value.reject_type(items.empty() ? "The value is empty" : "An item of the list is empty");
    items.emplace_back(item);
    rest = trim(rest.substr(end));
    if (rest.empty()) return items;
    if (!list || rest.front() != ',') value.reject("text follows the closing quote");
  }
}

std::string_view number_advice(const Written& value) {
  const ValueType& type = value.key.type;
  if (type.kind == ValueKind::size) return "Write bytes, or a unit as in 512MiB or 70GB";
  if (type.kind == ValueKind::duration) {
    return "Write 90s, 30m, 3h, 3:50:00 or 1-12:00:00, or 0 for off; any other bare number and 4:00 are ambiguous";
  }
  if (value.text.find_first_of("#;") != std::string::npos) return "A comment needs white space before its # or ;";
  if (type.kind == ValueKind::per_axis || type.kind == ValueKind::integers || type.kind == ValueKind::shape)
    return "Separate the numbers by commas";
  const bool whole = type.kind == ValueKind::count || type.kind == ValueKind::seed;
  if (whole && value.text.find_first_of(".,_ ") != std::string::npos)
    return "Write 10000 or 1e4, and do not group digits";
  if (type.kind != ValueKind::counts && type.kind != ValueKind::reals && value.text.find(',') != std::string::npos) {
    return "Write a decimal point, not a comma, and do not group digits";
  }
  return "";
}

template <class Number>
Number within_range(const Written& value, std::optional<Number> number) {
  const ValueType& type = value.key.type;
  if (!number) value.reject_type(number_advice(value));
  const auto real = static_cast<double>(*number);
  const bool low = type.above_minimum ? real <= type.minimum : real < type.minimum;
  const bool high = type.below_maximum ? real >= type.maximum : real > type.maximum;
  if (type.kind != ValueKind::seed && (low || high)) value.reject_type(number_advice(value));
  if (type.below_maximum && static_cast<float>(real) >= type.maximum) {
    value.reject_type(fmt::format("In fp32 this rounds to {}", type.maximum));
  }
  return *number;
}

size_t match_word(const Written& value, std::string_view word, const std::vector<std::string_view>& words) {
  const auto found = std::ranges::find(words, word);
  if (found != words.end()) return found - words.begin();
  if (value.key.name == "model.family" &&
      (word == "mixtral" || word.starts_with("qwen2") || word == "qwen3" || word == "qwen3_moe"))
    value.reject_type(fmt::format("{} is of the family llama", word));
  const std::string_view guess = word == "mae" && value.key.name == "model.loss" ? "l1" : nearest(word, words);
  value.reject_type(guess.empty() ? "" : fmt::format("Did you mean {}?", guess));
}

std::string canonical_paths(const Written& value, const std::vector<std::string>& paths) {
  const ValueKind kind = value.key.type.kind;
  std::string text;
  for (const std::string& path : paths) {
    if (kind != ValueKind::names && (path.starts_with('~') || path.starts_with('$'))) {
      value.reject("~ and variables are not expanded; write the path in full, or put ./ before such a name");
    }
    const bool separates = kind != ValueKind::path && path.find(',') != std::string::npos;
    const bool plain =
        !separates && trim(path) == path && !is_quote(path.front()) && !starts_with_typographic_quote(path);
    const char quote = path.find('"') == std::string::npos ? '"' : '\'';
    text += (text.empty() ? "" : ", ") + (plain ? path : quote + path + quote);
  }
  return text;
}

// No key holds a comma, so here one separates inside quotes too.
std::string canonical_keys(const Written& value, const std::vector<std::string>& items,
                           std::span<const Key> of_layers) {
  const std::string origin = fmt::format("{}: {}", value.origin, value.key.name);
  std::set<std::string_view> names;
  for (const std::string& item : items) {
    for (const std::string& name : split_items({value.key, item, value.origin}, true)) {
      names.insert(require_key(lower_case(name), origin, of_layers).name);
    }
  }
  return join({names.begin(), names.end()});
}

std::string canonical_list(const Written& value, const std::vector<std::string>& items, auto parse) {
  std::string text;
  for (const std::string& item : items) {
    for (const std::string& number : split_items({value.key, item, value.origin}, true)) {
      text += fmt::format("{}{}", text.empty() ? "" : ", ", within_range(value, parse(lower_case(number))));
    }
  }
  return text;
}

std::string canonical_counts(const Written& value, const std::vector<std::string>& items) {
  return canonical_list(value, items, parse_count);
}

std::string canonical_per_axis(const Written& value, const std::vector<std::string>& items) {
  std::string text = canonical_counts(value, items);
  if (std::ranges::count(text, ',') > 2) value.reject_type("");
  return text;
}

std::string canonical_shape(const Written& value, const std::vector<std::string>& items) {
  constexpr size_t most_axes = 8;
  std::string text = canonical_counts(value, items);
  const std::vector<std::string> sizes = split_items({value.key, text, value.origin}, true);
  double elements = 1;
  for (const std::string& size : sizes) elements *= std::stod(size);
  if (sizes.size() > most_axes || elements > 0x1p40) {
    value.reject(fmt::format("a sample may have {} axes and 2^40 elements at most", most_axes));
  }
  return text;
}

std::optional<int64_t> parse_integer(std::string_view text) {
  const bool negative = text.starts_with('-');
  const std::optional<uint64_t> size = parse_count(text.substr(negative ? 1 : 0));
  if (!size || *size > INT64_MAX) return std::nullopt;
  return static_cast<int64_t>(*size) * (negative ? -1 : 1);
}

// `8100-8200` with both ends, or one number.
Range parse_range(const Written& value, std::string_view text) {
  const auto end_of = [&](std::string_view word) {
    const std::optional<uint64_t> number = parse_count(lower_case(trim(word)));
    if (!number) value.reject_type("Write a range as in 8100-8200");
    return static_cast<int64_t>(within_range(value, number));
  };
  const size_t dash = text.find('-');
  const int64_t first = end_of(text.substr(0, dash));
  const int64_t last = dash == std::string_view::npos ? first : end_of(text.substr(dash + 1));
  if (last < first) value.reject(fmt::format("the range {}-{} ends before it starts", first, last));
  return {first, last + 1};
}

std::string canonical_ranges(const Written& value, const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) {
    for (const std::string& word : split_items({value.key, item, value.origin}, true)) {
      const Range range = parse_range(value, word);
      text += fmt::format("{}{}", text.empty() ? "" : ", ", range.begin);
      if (range.size() > 1) text += fmt::format("-{}", range.end - 1);
    }
  }
  return text;
}

bool is_list(ValueKind kind) {
  using enum ValueKind;
  return kind == paths || kind == keys || kind == counts || kind == reals || kind == ranges || kind == names ||
         kind == integers || kind == per_axis || kind == shape;
}

}  // namespace

std::string canonical_value(const Key& key, std::string_view text, const std::string& origin,
                            std::span<const Key> of_layers) {
  const Written value{key, text, origin};
  const ValueKind kind = key.type.kind;
  const std::vector<std::string> items = split_items(value, is_list(kind));
  std::string word = lower_case(trim(items.front()));
  if (items.size() == 1 && key.may_be_unset() && word == key.fallback) return word;
  switch (kind) {
    case ValueKind::boolean:
      return match_word(value, word, {"true", "yes", "on", "false", "no", "off"}) < 3 ? "true" : "false";
    case ValueKind::count:
    case ValueKind::seed: return fmt::format("{}", within_range(value, parse_count(word)));
    case ValueKind::real: return fmt::format("{}", within_range(value, parse_real(word)));
    case ValueKind::size: return fmt::format("{:.0f}", within_range(value, parse_bytes(word)));
    case ValueKind::duration:
      return word == "none" ? "0s" : fmt::format("{}s", within_range(value, parse_seconds(word)));
    case ValueKind::keyword: return std::string(key.type.keywords[match_word(value, word, key.type.keywords)]);
    case ValueKind::names:
    case ValueKind::path:
    case ValueKind::paths: return canonical_paths(value, items);
    case ValueKind::keys: return canonical_keys(value, items, of_layers);
    case ValueKind::counts: return canonical_counts(value, items);
    case ValueKind::reals: return canonical_list(value, items, parse_real);
    case ValueKind::ranges: return canonical_ranges(value, items);
    case ValueKind::integer: return fmt::format("{}", within_range(value, parse_integer(word)));
    case ValueKind::integers: return canonical_list(value, items, parse_integer);
    case ValueKind::per_axis: return canonical_per_axis(value, items);
    case ValueKind::shape: return items.size() == 1 && word == scalar_shape ? word : canonical_shape(value, items);
  }
  return {};
}

std::vector<std::string> list_items(const Key& key, std::string_view text) {
  return split_items({key, text, key.name}, true);
}

std::string default_value(const Key& key) {
  return key.fallback.empty() ? "none" : canonical_value(key, key.fallback, "the table of keys");
}

Values::Values(DeckValues values) : values_(std::move(values)) {
  static const DeckValues defaults = [] {
    DeckValues all;
    for (const Key& key : deck_keys()) all.emplace(key.name, default_value(key));
    return all;
  }();
  values_.insert(defaults.begin(), defaults.end());
}

bool Values::has(const std::string& key) const {
  const Key& entry = require_key(key, key);
  return text(key) != (entry.may_be_unset() ? entry.fallback : "none");
}

uint64_t Values::seed(const std::string& key) const { return parse_count(text(key)).value_or(0); }
double Values::real(const std::string& key) const { return parse_real(text(key)).value_or(0); }
double Values::seconds(const std::string& key) const { return parse_seconds(text(key)).value_or(0); }

std::vector<std::string> Values::list(const std::string& key) const {
  if (!has(key)) return {};
  return list_items(require_key(key, key), text(key));
}

std::vector<int64_t> Values::counts(const std::string& key) const {
  std::vector<int64_t> numbers;
  if (text(key) == scalar_shape) return numbers;
  for (const std::string& item : list(key)) numbers.push_back(parse_integer(item).value_or(0));
  return numbers;
}

std::vector<double> Values::reals(const std::string& key) const {
  std::vector<double> numbers;
  for (const std::string& item : list(key)) numbers.push_back(parse_real(item).value_or(0));
  return numbers;
}

std::vector<Range> Values::ranges(const std::string& key) const {
  std::vector<Range> found;
  for (const std::string& item : list(key)) found.push_back(parse_range({require_key(key, key), item, key}, item));
  return found;
}

std::string Values::path(const std::string& key) const {
  return has(key) ? split_items({require_key(key, key), text(key), key}, false).front() : "";
}

void require_values(const Values& values, const std::vector<std::string>& keys, const std::string& origin,
                    std::string_view advice) {
  std::vector<std::string_view> missing;
  for (const std::string& key : keys) {
    if (!values.has(key)) missing.emplace_back(key);
  }
  if (missing.empty()) return;
  refuse("{}: {} {} missing; {}", origin, join(missing, ", ", " and "), missing.size() > 1 ? "are" : "is", advice);
}

}  // namespace tessera::deck

std::vector<std::string> tessera::names_in(const std::string& value) {
  return deck::list_items({.name = "a list", .type = {ValueKind::names}}, value);
}

std::string tessera::shape_value(const Shape& shape) {
  return shape.empty() ? std::string(deck::scalar_shape) : fmt::format("{}", fmt::join(shape, ", "));
}
