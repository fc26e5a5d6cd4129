#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace tessera {

// Sorted bytewise; there may be none.
std::vector<std::string> matches_of(const std::string& pattern);
[[noreturn]] void refuse_unmatched(const std::string& pattern);

// The patterns in their order, and each one's matches sorted bytewise. A pattern without a match is refused.
std::vector<std::filesystem::path> expand_patterns(std::span<const std::string> patterns);

}  // namespace tessera
