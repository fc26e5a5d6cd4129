#pragma once

#include <charconv>
#include <optional>
#include <string>

#include "../command.hpp"

namespace tessera::cli {

inline std::optional<int> given_count(const Arguments& arguments, const std::string& option) {
  const auto given = arguments.options.find(option);
  if (given == arguments.options.end()) return std::nullopt;
  const std::string& text = given->second;
  int count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error == std::errc::result_out_of_range)
    refuse("--{} is {}, which is out of range; use a smaller count", option, text);
  if (end != text.data() + text.size() || count < 1) {
    refuse("--{} is '{}'; it must be a whole number from 1 on, in digits", option, text);
  }
  return count;
}

}  // namespace tessera::cli
