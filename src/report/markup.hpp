#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <type_traits>

namespace tessera::report {

// HTML. Text becomes markup only by being escaped, so nothing from a run's files can become a tag.
class Markup {
 public:
  Markup() = default;

  // Of the arguments, other markup and numbers go in as they are, and text is escaped.
  template <size_t N, class... Args>
  explicit Markup(const char (&pattern)[N], const Args&... args)  // NOLINT(*-avoid-c-arrays): it admits only literals.
      : html_(fmt::format(fmt::runtime(pattern), safe(args)...)) {}

  Markup& operator+=(const Markup& more) {
    html_ += more.html_;
    return *this;
  }
  bool empty() const { return html_.empty(); }
  const std::string& html() const { return html_; }

 private:
  static std::string escape(std::string_view text);

  template <class T>
  static auto safe(const T& value) {
    if constexpr (std::is_same_v<T, Markup>) {
      return std::string_view(value.html_);
    } else if constexpr (std::is_arithmetic_v<T> && !std::is_same_v<T, char>) {
      return value;
    } else {
      return escape(value);
    }
  }

  std::string html_;
};

Markup card(std::string_view title, const Markup& body, bool wide = false);
Markup remark(std::string_view text);
// One entry of a legend. Colours are numbered from 0 to 6.
Markup swatch(int colour, std::string_view label);
// A piece of a bar, which is at most full.
Markup bar(int colour, double part, double whole);

// The classes of a line, and its entry in a legend. When the colours run out, they come again with dashes.
std::string line_look(size_t number);
Markup line_key(size_t number, std::string_view label);
// The same for one of several runs. Pointing at its entry dims the other runs' curves. Among many runs an entry has the
// run's number, and its name only if `named`.
std::string run_look(size_t index);
Markup run_key(size_t index, std::string_view name, size_t runs, bool named = false);

// `runs` is the number of those that it compares.
Markup page(std::string_view title, const Markup& body, size_t runs = 0);

}  // namespace tessera::report
