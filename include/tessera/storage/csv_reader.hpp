#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Tessera's own tables, also as a spreadsheet or an editor has saved them.
namespace tessera {

// A row is a line, even within quotes, so that a stray quote costs no other row. Blank rows are passed over.
class CsvReader {
 public:
  // The header is the first of the top lines that names `columns[0]` and two more of them, in any order.
  CsvReader(std::string bytes, std::span<const std::string_view> columns);
  CsvReader(const CsvReader&) = delete;
  CsvReader& operator=(const CsvReader&) = delete;

  // Without a header this is 0, and the cells are taken to be in the order of `columns`.
  int columns_found() const { return columns_found_; }
  // Whether the text so far has had titles, other columns or notes, which `cell` does not give.
  bool has_other_text() const { return other_text_; }

  bool advance();
  int64_t line_number() const { return line_number_; }
  std::string_view line() const { return line_; }
  bool line_is_ended() const { return ended_; }
  char separator() const { return row_separator_; }
  // Whether the row has as many cells as the header.
  bool is_regular() const { return cells_.size() == width_; }
  bool has_column(size_t column) const { return places_[column].has_value(); }
  // Without quotes and padding. Empty if the file or the row lacks it.
  std::string_view cell(size_t column) const;
  // The first cell past the header's that holds something.
  std::string_view surplus() const;

 private:
  bool take_line();
  bool take_header(std::span<const std::string_view> columns);

  std::string text_;
  std::string_view rest_, line_;
  int64_t line_number_ = 0;
  bool ended_ = false, other_text_ = false;
  char separator_ = ',', row_separator_ = ',';
  int columns_found_ = 0;
  size_t width_ = 0;
  std::vector<std::optional<size_t>> places_;  // Of each column, among a row's cells.
  std::vector<std::string> cells_;
};

// Of a number as Tessera writes it, and nothing else.
std::optional<double> plain_number(std::string_view text);
// The plain spelling of a number that has this decimal mark, and perhaps a sign, groups of thousands or a percent sign.
std::optional<std::string> respell_number(std::string_view text, char decimal_mark);
// Also as "12.0", "1.2E+01" or "12,000".
std::optional<int64_t> whole_number(std::string_view text);

}  // namespace tessera
