#include "tessera/storage/csv_reader.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>

namespace tessera {
namespace {

void replace_each(std::string& text, std::string_view from, std::string_view to) {
  if (text.find(from) == std::string::npos) return;
  std::string changed;
  size_t start = 0;
  for (size_t at = 0; (at = text.find(from, start)) != std::string::npos; start = at + from.size()) {
    changed.append(text, start, at - start).append(to);
  }
  text = std::move(changed.append(text, start));
}

// Names and numbers are ASCII in every encoding, so only UTF-16 needs decoding, and only so far.
std::string narrowed(std::string_view utf16, bool big_endian) {
  std::string text;
  for (size_t at = 0; at + 1 < utf16.size(); at += 2) {
    const auto byte = [&](bool second) { return static_cast<unsigned char>(utf16[at + (second ? 1 : 0)]); };
    const int unit = byte(big_endian) | byte(!big_endian) << 8;
    if (unit == 0xA0 || unit == 0x202F) {
      text += ' ';
    } else {
      text += unit < 0x80 ? static_cast<char>(unit) : '?';
    }
  }
  return text;
}

std::string plain_text(std::string bytes) {
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    bytes = narrowed(std::string_view(bytes).substr(2), bytes.front() == '\xFE');
  }
  if (bytes.ends_with('\x1A')) bytes.pop_back();  // DOS's end of a file.
  replace_each(bytes, "\xEF\xBB\xBF", "");
  replace_each(bytes, "\r\n", "\n");
  std::ranges::replace(bytes, '\r', '\n');
  for (const char* unbreakable_space : {"\u00A0", "\u202F"}) replace_each(bytes, unbreakable_space, " ");
  replace_each(bytes, "\u2212", "-");
  return bytes;
}

void split_cells(std::string_view line, char separator, std::vector<std::string>& cells) {
  cells.assign(1, "");
  bool quoted = false;
  for (size_t at = 0; at < line.size(); ++at) {
    if (line[at] == separator && !quoted) {
      cells.emplace_back();
    } else if (line[at] != '"') {
      cells.back() += line[at];
    } else if (quoted && line.substr(at).starts_with("\"\"")) {
      cells.back() += line[at++];
    } else {
      quoted = !quoted;
    }
  }
  for (std::string& cell : cells) {
    cell.erase(cell.find_last_not_of(" \t") + 1);
    cell.erase(0, cell.find_first_not_of(" \t"));
  }
}

std::string column_name(std::string heading) {
  for (char& letter : heading) {
    letter = letter == ' ' || letter == '-' ? '_' : static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return heading;
}

// "1,234,567" without its marks. Nothing if they do not stand between thousands.
std::optional<std::string> ungrouped(std::string_view digits) {
  const size_t first = digits.find_first_of(",. '");
  if (first == std::string_view::npos) return std::string(digits);
  if (first == 0 || first > 3 || digits.front() == '0' || (digits.size() - first) % 4 != 0) return std::nullopt;
  std::string joined(digits.substr(0, first));
  for (size_t at = first; at < digits.size(); at += 4) {
    if (digits[at] != digits[first]) return std::nullopt;
    joined += digits.substr(at + 1, 3);
  }
  return joined;
}

}  // namespace

CsvReader::CsvReader(std::string bytes, std::span<const std::string_view> columns)
    : text_(plain_text(std::move(bytes))), rest_(text_), places_(columns.size()) {
  constexpr int most_titles = 20;
  for (int titles = 0; titles <= most_titles && take_line(); ++titles) {
    if (take_header(columns)) return;
    other_text_ = other_text_ || !line_.starts_with("sep=");  // Excel's hint says nothing that the header does not.
  }
  rest_ = text_;
  line_number_ = 0;
  other_text_ = false;
  width_ = columns.size();
  for (size_t column = 0; column < width_; ++column) places_[column] = column;
}

bool CsvReader::take_line() {
  while (!rest_.empty()) {
    line_ = rest_.substr(0, rest_.find('\n'));
    ended_ = line_.size() < rest_.size();
    rest_.remove_prefix(line_.size() + (ended_ ? 1 : 0));
    ++line_number_;
    if (line_.find_first_not_of(",;|\t \"") != std::string_view::npos) return true;
  }
  return false;
}

bool CsvReader::take_header(std::span<const std::string_view> columns) {
  for (const char separator : {',', ';', '\t', '|'}) {
    split_cells(line_, separator, cells_);
    std::ranges::transform(cells_, cells_.begin(), column_name);
    const auto is_named = [&](std::string_view name) { return std::ranges::count(cells_, name) > 0; };
    const auto found = std::ranges::count_if(columns, is_named);
    if (found < 3 || !is_named(columns.front())) continue;
    for (size_t column = 0; column < columns.size(); ++column) {
      if (is_named(columns[column])) places_[column] = std::ranges::find(cells_, columns[column]) - cells_.begin();
    }
    separator_ = separator;
    width_ = cells_.size();
    columns_found_ = static_cast<int>(found);
    other_text_ = other_text_ || std::ssize(cells_) - std::ranges::count(cells_, "") > found;
    return true;
  }
  return false;
}

bool CsvReader::advance() {
  if (!take_line()) return false;
  // A job may have added rows of its own after the file was saved in another form.
  row_separator_ = line_.find(separator_) == std::string_view::npos ? ',' : separator_;
  split_cells(line_, row_separator_, cells_);
  auto others = std::ssize(cells_) - std::ranges::count(cells_, "");
  for (size_t column = 0; column < places_.size(); ++column) others -= cell(column).empty() ? 0 : 1;
  other_text_ = other_text_ || others > 0;
  return true;
}

std::string_view CsvReader::cell(size_t column) const {
  const size_t place = places_[column].value_or(cells_.size());
  return place < cells_.size() ? std::string_view(cells_[place]) : "";
}

std::string_view CsvReader::surplus() const {
  for (size_t place = width_; place < cells_.size(); ++place) {
    if (!cells_[place].empty()) return cells_[place];
  }
  return "";
}

std::optional<double> plain_number(std::string_view text) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

std::optional<std::string> respell_number(std::string_view text, char decimal_mark) {
  if (decimal_mark == '.' && plain_number(text)) return std::string(text);
  const bool percent = text.ends_with('%');
  if (percent) text = text.substr(0, text.find_last_not_of("% ") + 1);
  const bool negative = text.starts_with('-');
  if (negative || text.starts_with('+') || text.starts_with('\'')) text.remove_prefix(1);
  const size_t mark = text.find(decimal_mark);
  std::optional<std::string> plain = ungrouped(text.substr(0, mark));
  if (!plain) return std::nullopt;
  if (mark != std::string_view::npos) plain->append(".").append(text.substr(mark + 1));
  if (negative) plain->insert(0, 1, '-');
  const std::optional<double> value = plain_number(*plain);
  if (!value) return std::nullopt;
  return percent ? fmt::format("{:.9g}", *value / 100) : plain;
}

std::optional<int64_t> whole_number(std::string_view text) {
  constexpr double largest = 0x1p48;  // Far less than a double can tell apart.
  for (const char mark : {'.', ','}) {
    const double value = plain_number(respell_number(text, mark).value_or("")).value_or(-1);
    if (value >= 0 && value <= largest && value == std::floor(value)) return static_cast<int64_t>(value);
  }
  return std::nullopt;
}

}  // namespace tessera
