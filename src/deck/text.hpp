#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tessera/core/ascii.hpp"

namespace tessera::deck {

// White space includes the no-break space, which text pasted from a web page brings along.
std::string_view trim(std::string_view text);
inline bool is_quote(char letter) { return letter == '"' || letter == '\''; }

// In quotes and cut short, with control characters made visible: for messages.
std::string excerpt(std::string_view text);
// The same for a name or a number, where a character outside ASCII is the fault and may be invisible.
std::string ascii_excerpt(std::string_view text);

bool is_utf8(std::string_view text);

std::string join(const std::vector<std::string_view>& words, std::string_view between, std::string_view before_last);
inline std::string join(const std::vector<std::string_view>& words) { return join(words, ", ", ", "); }

// The candidate that `word` is most likely a typo for, or empty if none is close.
std::string_view nearest(std::string_view word, const std::vector<std::string_view>& candidates);

}  // namespace tessera::deck
